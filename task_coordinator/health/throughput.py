"""How many jobs ended, and when: the tallies, and the jobs that they have not reached yet."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models import Sum

from task_coordinator.health.figures import Count
from task_coordinator.store.stats import scans, tallies
from task_coordinator.values import instants
from task_coordinator.values.statuses import FAILURES, Status

#: The most jobs of one status that are read beyond the tallies.
TAIL = 50_000


@dataclass(frozen=True)
class Period:
    start: datetime
    end: datetime
    succeeded: Count
    #: Those that timed out too.
    failed: Count


class Throughput:
    def __init__(self, using: str, now: datetime) -> None:
        self._using, self._now = using, now
        self._since = max(tallies.counted_until(using), tallies.window_start(tallies.HOUR, now))
        self._tail = {
            status: scans.Scan(
                using, status, scans.methods(using, status), self._since, total=TAIL
            ).counts_by_minute()
            for status in tallies.COUNTED
        }
        self._capped = {s for s, rows in self._tail.items() if sum(n for *_, n in rows) >= TAIL}

    def periods(self, span: timedelta) -> list[Period]:
        """The minutes of the last hour, or the hours of the last day. The last is under way."""
        first = tallies.window_start(span, self._now)
        stored = tallies.of_span(self._using, span).filter(start__gte=first)
        jobs: Counter[tuple[datetime, str]] = Counter()
        for start, status, count in stored.values_list("start", "status").annotate(Sum("jobs")):
            jobs[instants.aware(start), status] += int(count)
        for status, rows in self._tail.items():
            for _, minute, count in rows:
                jobs[tallies.floor(minute, span), status] += count

        def ended(start: datetime, *statuses: str) -> Count:
            is_capped = start + span > self._since and not self._capped.isdisjoint(statuses)
            return Count(sum(jobs[start, status] for status in statuses), is_capped)

        starts = [first + n * span for n in range(tallies.KEPT[span] // span)]
        return [
            Period(at, at + span, ended(at, Status.SUCCEEDED), ended(at, *FAILURES))
            for at in starts
        ]

    def succeeded_in_last_hour(self, methods: list[str]) -> dict[str, Count]:
        first = tallies.window_start(tallies.MINUTE, self._now)
        stored = tallies.of_span(self._using, tallies.MINUTE)
        stored = stored.filter(start__gte=first, status=Status.SUCCEEDED)
        jobs = Counter({m: int(n) for m, n in stored.values_list("method").annotate(Sum("jobs"))})
        for method, minute, count in self._tail[Status.SUCCEEDED]:
            jobs[method] += count * (minute >= first)
        return {method: Count(jobs[method], Status.SUCCEEDED in self._capped) for method in methods}


def totals(using: str) -> list[tuple[str, str, int]]:
    """The method, status and number of all jobs that were ever tallied. These only grow."""
    return list(tallies.of_span(using, tallies.EVER).values_list("method", "status", "jobs"))
