"""Finds the jobs that match a filter. The order is whichever an index already has."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, reduce
from operator import itemgetter, or_
from typing import Any, TypeAlias

from django.db.models import Case, Q, QuerySet, When

from task_coordinator.db import database
from task_coordinator.health.figures import Count
from task_coordinator.models import Dependency, Job
from task_coordinator.models.job import JobQuerySet
from task_coordinator.store.stats import scans
from task_coordinator.values.statuses import FINAL, Status

#: In the order in which a list shows them.
STATUSES: tuple[str, ...] = (Status.RUNNING, Status.READY, Status.BLOCKED, Status.SCHEDULED, *FINAL)
#: Counting stops here.
CAP = 10_000
#: A filter with an index of its own. A job passes if it meets any of the conditions, each of
#: which comes with its index's order.
Lead: TypeAlias = list[tuple[Q, list[str]]]


@dataclass(frozen=True)
class Selection:
    """Every read but `walk` belongs inside `scans.following_indexes`."""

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
        return bool(self._leads() or self._links())

    @cached_property
    def counts(self) -> dict[str, Count]:
        """By status, for a selection that is not narrow."""
        return {
            scan.status: Count.up_to(CAP, sum(replace(scan, total=CAP + 1).counts().values()))
            for scan in self._scans
        }

    def count(self) -> Count:
        if self.is_narrow:
            ids, is_capped = self._looked_up
            return Count(len(ids), is_capped)
        return Count.sum(self.counts.values())

    def first(self, count: int) -> list[int]:
        """Ids: the unfinished as they will run, then the latest to end. Unfiltered, the newest."""
        jobs = Job.objects.using(self.using).values_list("id", flat=True)
        if self.is_narrow:
            return self._looked_up[0][:count]
        if self == Selection(self.using):
            return list(jobs.order_by("-id")[:count])
        ids: list[int] = []
        for scan in self._scans:
            if scan.status in FINAL or len(ids) >= count:
                continue
            if scan.status == Status.SCHEDULED and not self.method:
                ids += jobs.filter(status=Status.SCHEDULED).order_by("run_at")[:count]
            else:
                bounded = scan if scan.status == Status.READY else replace(scan, total=CAP)
                ids += bounded.next_to_run(count)
        if (left := count - len(ids)) > 0:
            ends = [end for s in self._scans if s.status in FINAL for end in s.latest(left)]
            ids += [pk for _, pk in sorted(ends, key=itemgetter(0), reverse=True)]
        return ids[:count]

    def walk(self, above: int, up_to: int, count: int) -> list[int]:
        """The lowest ids in a range. Unless few jobs match, this may read much of the table."""
        with database(self.using).following_indexes():
            if not (total := self.count()).is_capped:
                return sorted(pk for pk in self.first(total.value) if above < pk <= up_to)[:count]
        jobs = self._matching().filter(id__gt=above, id__lte=up_to).order_by("id")
        return list(jobs.values_list("id", flat=True)[:count])

    def still_matching(self, ids: Sequence[int]) -> JobQuerySet:
        return self._matching().filter(id__in=ids)

    @cached_property
    def _scans(self) -> list[scans.Scan]:
        return [
            scans.Scan(
                self.using,
                status,
                [self.method] if self.method else scans.methods(self.using, status),
                self.since,
                self.until,
            )
            for status in self.statuses
            if status in FINAL or not (self.since or self.until)
        ]

    @cached_property
    def _looked_up(self) -> tuple[list[int], bool]:
        """The ids, and whether the index held more jobs than were looked at."""
        ids: dict[int, None] = {}
        leads, links, is_capped = self._leads(), self._links(), False
        if not leads:
            # Read apart, as the planner could start a join from the table of jobs.
            linked = list(links.pop()[: CAP + 1])
            leads, is_capped = [[(Q(id__in=linked[:CAP]), ["-id"])]], len(linked) > CAP
        passes = self._passes(leads[1:], links)
        for condition, order in leads[0]:
            jobs = self._in_time().filter(condition).order_by(*order)
            seen = list(jobs.values_list("id", passes)[: CAP + 1])
            ids |= dict.fromkeys(pk for pk, is_match in seen[:CAP] if is_match)
            is_capped |= len(seen) > CAP
            if len(ids) >= CAP and is_capped:
                break
        return [*ids], is_capped

    def _leads(self) -> list[Lead]:
        """The most telling first."""
        leads: list[Lead] = []
        if self.ids is not None:
            leads.append([(Q(id__in=self.ids), ["-id"])])
        if self.search:
            leads.append(self._searches())
        if self.schedule:
            leads.append([(Q(interval_lock=self.schedule), ["-tick"])])
        return leads

    def _links(self) -> list[QuerySet[Any]]:
        """The ids that `before` allows, and those that `after` does."""
        links = Dependency.objects.using(self.using)
        return [
            links.filter(**{near: pk}).values_list(far, flat=True)
            for near, pk, far in (("job", self.before, "parent"), ("parent", self.after, "job"))
            if pk
        ]

    def _searches(self) -> Lead:
        key, line = self.search, ["finished_at", "run_at", "id"]
        number = re.fullmatch(r"(?:.*#)?\s*([0-9]{1,18})", key.replace(",", ""))
        searches = [(Q(id=int(number[1])), ["id"])] if number else []
        searches += [(Q(idempotency_key=key), ["method"]), (Q(dedupe_key=key), ["method"])]
        if set(self.statuses) - set(FINAL):
            searches.append((Q(serial_key=key, finished_at=None), line))
        return [*searches, (Q(serial_key=key, finished_at__isnull=False), [f"-{c}" for c in line])]

    def _in_time(self) -> JobQuerySet:
        bounds = {"finished_at__gte": self.since, "finished_at__lt": self.until}
        return Job.objects.using(self.using).filter(**{k: v for k, v in bounds.items() if v})

    def _passes(self, leads: list[Lead], links: list[QuerySet[Any]]) -> Case:
        """No index can serve a CASE, so stale statistics cannot lead the planner astray."""
        condition = Q(status__in=self.statuses) & (Q(method=self.method) if self.method else Q())
        for lead in leads:
            condition &= reduce(or_, (alternative for alternative, _ in lead))
        for linked in links:
            condition &= Q(id__in=linked)
        return Case(When(condition, then=1), default=0)

    def _matching(self) -> JobQuerySet:
        passes = self._passes(self._leads(), self._links())
        return self._in_time().alias(passes=passes).filter(passes=1)
