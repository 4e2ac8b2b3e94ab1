"""Counts ended jobs by minute, by hour and in all, so that no chart has to read a day of jobs.

Time is counted once, in slices. A slice is added together with the mark of how far the count has
come, and only if that mark has not moved since, so any number of processors may try at once.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timedelta

from django.db.models import Max, QuerySet

from task_coordinator.db import batching, database
from task_coordinator.models import Tally
from task_coordinator.store.stats import scans
from task_coordinator.values import instants
from task_coordinator.values.recurrence import EPOCH
from task_coordinator.values.statuses import FAILURES, Status

COUNTED = (Status.SUCCEEDED, *FAILURES)
MINUTE, HOUR, EVER = timedelta(minutes=1), timedelta(hours=1), timedelta(0)
KEPT = {MINUTE: HOUR, HOUR: timedelta(days=1)}
#: A job's end is committed a little after it. One that takes longer than this is not counted.
SETTLING = timedelta(seconds=10)

_NARROWEST = timedelta(milliseconds=1)
_LOCK = "SELECT pg_advisory_xact_lock(hashtext('task_coordinator_tally'))"
_ADD = """INSERT INTO task_coordinator_tally AS tally
        (span, start, method, status, jobs, counted_until)
    VALUES (:span, :start, :method, :status, :jobs, :until)
    ON CONFLICT (span, start, method, status)
    DO UPDATE SET jobs = tally.jobs + excluded.jobs, counted_until = excluded.counted_until"""


def catch_up(using: str) -> Iterator[None]:
    """Counts what has ended and settled. It yields between slices, so that the caller can rest."""
    now, mark = database(using).now(), counted_until(using)
    since, until = max(mark, window_start(HOUR, now)), now - SETTLING
    by_status = [scans.Scan(using, s, scans.methods(using, s), until=until) for s in COUNTED]
    width, limit = HOUR, batching.TALLIED_ROWS
    while ends := [end for scan in by_status if (end := replace(scan, since=since).first_end())]:
        since = min(ends)
        span = MINUTE if since >= floor(now - HOUR, HOUR) else HOUR
        end = min(since + width, floor(since, span) + span, until)
        slices = [replace(scan, since=since, until=end) for scan in by_status]
        can_narrow = end - since > _NARROWEST
        counts = {s.status: (replace(s, total=limit) if can_narrow else s).counts() for s in slices}
        most = max(sum(by_method.values()) for by_method in counts.values())
        if can_narrow and most >= limit:
            width = (end - since) / 4
        elif _add(using, counts, since, end, mark, now):
            since = mark = end
            width = min(width * 2, HOUR) if most < limit / 3 else width
        else:
            return
        yield


def counted_until(using: str) -> datetime:
    latest = of_span(using, EVER).aggregate(latest=Max("counted_until"))["latest"]
    return instants.aware(latest) if latest else EPOCH


def of_span(using: str, span: timedelta) -> QuerySet[Tally]:
    return Tally.objects.using(using).filter(span=int(span.total_seconds()))


def floor(instant: datetime, span: timedelta) -> datetime:
    return instant - (instant - EPOCH) % span if span else EPOCH


def window_start(span: timedelta, now: datetime) -> datetime:
    """The start of the oldest minute, or hour, that is kept."""
    return floor(now, span) + span - KEPT[span]


def _add(
    using: str,
    counts: Mapping[str, Mapping[str, int]],
    since: datetime,
    until: datetime,
    mark: datetime,
    now: datetime,
) -> bool:
    db = database(using)
    with db.transaction():
        db.lock(_LOCK)
        if counted_until(using) != mark or not any(counts.values()):
            return False
        spans = [EVER, *(span for span in KEPT if since >= window_start(span, now))]
        rows = [
            {"span": int(span.total_seconds()), "start": floor(since, span), "until": until}
            | {"method": method, "status": status, "jobs": jobs}
            for span in spans
            for status, by_method in counts.items()
            for method, jobs in by_method.items()
        ]
        db.run_many(_ADD, rows)
        for span in KEPT:
            of_span(using, span).filter(start__lt=window_start(span, now)).delete()
    return True
