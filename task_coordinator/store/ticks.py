"""Advances due schedules and adds their jobs, in one transaction."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from datetime import datetime

from django.db import connections
from django.db.models import Exists, OuterRef, Q, QuerySet

from task_coordinator import definitions, payloads, recurrence, registry
from task_coordinator.conf import conf
from task_coordinator.durations import MICROSECOND
from task_coordinator.exceptions import InvalidValue
from task_coordinator.spelling import quote
from task_coordinator.store import adding, clock, sql, tables, transitions, wakeups
from task_coordinator.store.rows import Rows

logger = logging.getLogger("task_coordinator")


def next_tick(using: str, ignored: Collection[int]) -> datetime | None:
    instant = _ticking(using, ignored).values_list("next_run_at", flat=True).first()
    return instant and clock.aware(instant)


def tick(using: str, now: datetime, ignored: set[int]) -> int:
    """Counts the due schedules of one batch. Those that are not ours to tick join `ignored`."""
    with sql.writing(using):
        due = _ticking(using, ignored).filter(next_run_at__lte=now)
        schedules = list(due.select_for_update(skip_locked=True, no_key=True)[: sql.BATCH])
        busy = running(using, [schedule.id for schedule in schedules])
        changes, runs = {}, []
        for schedule in schedules:
            if not _is_ours(schedule):
                ignored.add(schedule.id)
                continue
            try:
                params = payloads.encode_params(schedule.params, payloads.NO_SIZE_LIMIT)
                changes[schedule.id], instant = _advance(schedule, now, schedule.id in busy)
            except (InvalidValue, OverflowError) as error:
                logger.error("The schedule %s cannot tick: %s", quote(schedule.name), error)
                ignored.add(schedule.id)
                continue
            if instant:
                runs.append((schedule, instant, params))
        sql.update_each(using, tables.IntervalLock, changes)
        add_runs(using, runs)
    return len(schedules)


def running(using: str, ids: Sequence[int]) -> set[int | None]:
    """Those of the schedules that have an unfinished run."""
    runs = _unfinished_runs(using).filter(interval_lock_id__in=ids)
    return set(runs.values_list("interval_lock_id", flat=True))


def add_runs(
    using: str, runs: Sequence[tuple[tables.IntervalLock, datetime, payloads.Encoded]]
) -> set[int]:
    """The caller has locked the schedules. Unique indexes refuse a second job for one tick."""
    if not runs:
        return set()
    schedules, instants, params = map(list, zip(*runs, strict=True))
    handlers = [registry.declared(schedule.method) for schedule in schedules]
    pairs = list(zip(schedules, handlers, strict=True))
    now, ids = adding.reserve(using, len(runs))
    wakeups.send(connections[using], *{handler.method for handler in handlers})
    return Rows(
        len(ids),
        id=ids,
        method=[handler.method for handler in handlers],
        params=params,
        priority=[h.priority if s.priority is None else s.priority for s, h in pairs],
        timeout=[schedule.timeout for schedule in schedules],
        expires_at=[handler.expires and now + handler.expires for handler in handlers],
        interval_lock_id=[schedule.id for schedule in schedules],
        tick=instants,
        run_at=instants,
        created_at=now,
        status=transitions.add(now, None, False, now),
    ).insert_new(using, tables.Job)


def _advance(
    schedule: tables.IntervalLock, now: datetime, is_busy: bool
) -> tuple[transitions.Changes, datetime | None]:
    """The changes to a due schedule, and the tick to run, if any."""
    rule = schedule.rule
    # A row that was written by hand need not be on the grid.
    first = rule.next_after(clock.aware(schedule.next_run_at) - MICROSECOND)
    if first > now:
        last, noticed = now, 0
    elif schedule.catch_up == "all":
        last, noticed = first, 1
    else:
        last = recurrence.latest_tick(rule, first, now)
        # Ticks that are more than a lease late count as one, or as none.
        instant, noticed = max(first, rule.next_after(now - conf().lease)), 0
        while instant <= last:
            instant, noticed = rule.next_after(instant), noticed + 1
        if schedule.catch_up != "none":
            noticed = max(noticed, 1)
    runs = noticed > schedule.skips_left and not is_busy
    changes = {
        "next_run_at": rule.next_after(last),
        "skips_left": max(schedule.skips_left - noticed, 0),
        "skipped": schedule.skipped + noticed - runs,
        "runs_kept": schedule.runs_kept + runs,
    }
    return changes, last if runs else None


def _is_ours(schedule: tables.IntervalLock) -> bool:
    is_declared = schedule.declared_by is None or schedule.name in definitions.entries()
    return is_declared and schedule.method in registry.entries()


def _ticking(using: str, ignored: Collection[int]) -> QuerySet[tables.IntervalLock]:
    # Under "all" a tick waits for the last run, where the other policies skip it.
    is_busy = Exists(_unfinished_runs(using).filter(interval_lock_id=OuterRef("id")))
    schedules = tables.IntervalLock.objects.using(using).exclude(id__in=ignored)
    return schedules.filter(~Q(catch_up="all") | ~is_busy, paused=False).order_by("next_run_at")


def _unfinished_runs(using: str) -> QuerySet[tables.Job]:
    return tables.jobs(using).filter(interval_lock__isnull=False, finished_at=None)
