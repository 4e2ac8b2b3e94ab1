"""Finds the jobs that match a filter. The order is whichever an index already has."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

from django.db.models import Q, Value
from django.db.models.functions import Concat

from task_coordinator.health.figures import Count
from task_coordinator.models import Dependency, Job
from task_coordinator.models.job import JobQuerySet
from task_coordinator.statuses import FINAL
from task_coordinator.store import census

#: In the order in which a list shows them.
STATUSES = ("running", "ready", "blocked", "scheduled", *FINAL)
#: Counting stops here.
CAP = 10_000


@dataclass(frozen=True)
class Selection:
    """Every read but `walk` belongs inside `census.following_indexes`."""

    using: str
    statuses: tuple[str, ...] = STATUSES
    method: str = ""
    #: These bound the time at which a job ended, so they leave out the unfinished.
    since: datetime | None = None
    until: datetime | None = None
    schedule: int | None = None
    #: An id, or a whole key of any kind.
    search: str = ""
    #: The jobs that wait for this one, or that it waits for.
    after: int | None = None
    before: int | None = None
    ids: tuple[int, ...] | None = None

    def among(self, statuses: tuple[str, ...]) -> Selection:
        return replace(self, statuses=tuple(s for s in self.statuses if s in statuses))

    @property
    def is_narrow(self) -> bool:
        """Whether something other than status and method leads to the jobs."""
        return bool(self._lookups())

    @cached_property
    def counts(self) -> dict[str, Count]:
        """By status, for a selection that is not narrow."""
        return {
            scan.status: Count.up_to(CAP, sum(replace(scan, total=CAP + 1).counts().values()))
            for scan in self._scans
        }

    def count(self) -> Count:
        if self.is_narrow:
            return Count.up_to(CAP, len(self._looked_up))
        return Count.sum(self.counts.values())

    def first(self, count: int) -> list[int]:
        """Ids: the unfinished as they will run, then the latest to end. Unfiltered, the newest."""
        jobs = Job.objects.using(self.using).values_list("id", flat=True)
        if self.is_narrow:
            return self._looked_up[:count]
        if self == Selection(self.using):
            return list(jobs.order_by("-id")[:count])
        ids: list[int] = []
        for scan in self._scans:
            if scan.status in FINAL or len(ids) >= count:
                continue
            if scan.status == "scheduled" and not self.method:
                ids += jobs.filter(status="scheduled").order_by("run_at")[:count]
            else:
                bounded = scan if scan.status == "ready" else replace(scan, total=CAP)
                ids += bounded.next_to_run(count)
        if (left := count - len(ids)) > 0:
            ends = [end for s in self._scans if s.status in FINAL for end in s.latest(left)]
            ids += [pk for _, pk in sorted(ends, reverse=True)]
        return ids[:count]

    def walk(self, above: int, up_to: int, count: int) -> list[int]:
        """The lowest ids in a range. Unless few jobs match, this may read much of the table."""
        with census.following_indexes(self.using):
            if not (total := self.count()).is_capped:
                return sorted(pk for pk in self.first(total.value) if above < pk <= up_to)[:count]
        jobs = self._matching().filter(id__gt=above, id__lte=up_to).order_by("id")
        return list(jobs.values_list("id", flat=True)[:count])

    def still_matching(self, ids: Sequence[int]) -> JobQuerySet:
        return self._matching().filter(id__in=ids)

    @cached_property
    def _scans(self) -> list[census.Scan]:
        return [
            census.Scan(
                self.using,
                status,
                [self.method] if self.method else census.methods(self.using, status),
                self.since,
                self.until,
            )
            for status in self.statuses
            if status in FINAL or not (self.since or self.until)
        ]

    @cached_property
    def _looked_up(self) -> list[int]:
        ids: dict[int, None] = {}
        for condition, order in self._lookups():
            if len(ids) <= CAP:
                jobs = self._matching().filter(condition).order_by(*order)
                ids |= dict.fromkeys(jobs.values_list("id", flat=True)[: CAP + 1])
        return [*ids]

    def _lookups(self) -> list[tuple[Q, list[str]]]:
        """Conditions that between them cover the selection, each with the order of its index."""
        if self.ids is not None:
            return [(Q(), ["-id"])]
        if self.search:
            return self._searches()
        if self.after or self.before:
            return [(Q(), [])]
        return [(Q(), ["-tick"])] if self.schedule else []

    def _searches(self) -> list[tuple[Q, list[str]]]:
        key = self.search
        number = re.fullmatch(r"(?:.*#)?\s*([0-9]{1,18})", key.replace(",", ""))
        line = ["finished_at", "run_at", "id"]
        return [
            *([(Q(id=int(number[1])), line[-1:])] if number else []),
            (Q(idempotency_key=key), ["method"]),
            (Q(dedupe_key=key), ["method"]),
            (Q(serial_key=key, finished_at=None), line),
            (Q(serial_key=key, finished_at__isnull=False), [f"-{column}" for column in line]),
        ]

    def _matching(self) -> JobQuerySet:
        # The concatenation keeps the planner from the indexes on status.
        jobs = Job.objects.using(self.using).alias(state=Concat("status", Value("")))
        links = Dependency.objects.using(self.using)
        conditions = {
            "state__in": None if self.statuses == STATUSES else self.statuses,
            "method": self.method or None,
            "finished_at__gte": self.since,
            "finished_at__lt": self.until,
            "interval_lock": self.schedule,
            "id__in": self.ids,
        }
        jobs = jobs.filter(**{name: v for name, v in conditions.items() if v is not None})
        if self.after:
            jobs = jobs.filter(id__in=links.filter(parent=self.after).values("job"))
        if self.before:
            jobs = jobs.filter(id__in=links.filter(job=self.before).values("parent"))
        if self.search:
            jobs = jobs.filter(
                Q(*(condition for condition, _ in self._searches()), _connector="OR")
            )
        return jobs
