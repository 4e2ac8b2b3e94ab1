"""Advances due schedules and adds their jobs, in one transaction."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from task_coordinator.config import definitions, registry
from task_coordinator.config.conf import conf
from task_coordinator.config.options import Misconfigured
from task_coordinator.db import database
from task_coordinator.exceptions import InvalidValue
from task_coordinator.models import IntervalLock, Job
from task_coordinator.store import wakeups
from task_coordinator.store.jobs.new_jobs import NOW, NewJobs
from task_coordinator.values import instants, payloads, recurrence
from task_coordinator.values.spelling import quote

logger = logging.getLogger("task_coordinator")

_UNFINISHED_RUNS = "task_coordinator_job WHERE interval_lock_id IS NOT NULL AND finished_at IS NULL"
_ITS_RUN = f"{_UNFINISHED_RUNS} AND interval_lock_id = schedule.id"
# Beyond these lie times that PostgreSQL holds and Python cannot read, such as "infinity".
_EARLIEST, _LATEST = "'1000-01-01'", "'9000-01-01'"
# Under "all" a tick waits for the last run, where the other policies skip it.
_TICKING = f"""task_coordinator_intervallock AS schedule
    WHERE NOT paused AND next_run_at BETWEEN {_EARLIEST} AND {_LATEST}
    AND id NOT IN (SELECT value FROM unnest(:ignored::bigint[]) AS ignored(value))
    AND (catch_up <> 'all' OR (SELECT 1 FROM {_ITS_RUN}) IS NULL)"""

# These are written by hand, as building them as querysets would delay each run by milliseconds.
_LOOK = f"""SELECT statement_timestamp(),
    (SELECT next_run_at FROM {_TICKING} AND next_run_at > :after ORDER BY next_run_at LIMIT 1),
    (SELECT max((SELECT created_at FROM {_ITS_RUN})) FROM task_coordinator_intervallock AS schedule
        WHERE NOT paused AND next_run_at <= statement_timestamp() AND catch_up = 'all')"""
_LOCK_DUE = f"""SELECT * FROM {_TICKING} AND next_run_at <= :until
    ORDER BY next_run_at LIMIT :batch FOR NO KEY UPDATE SKIP LOCKED"""
_WITH_UNFINISHED_RUN = f"""SELECT interval_lock_id FROM {_UNFINISHED_RUNS}
    AND interval_lock_id = ANY(:ids::bigint[])"""
_ADVANCE = """UPDATE task_coordinator_intervallock
    SET next_run_at = :next_run_at::timestamptz, skips_left = :skips_left::bigint,
        skipped = :skipped::bigint, runs_kept = :runs_kept::bigint
    WHERE id = :id RETURNING id"""
_NAMES = "SELECT name FROM task_coordinator_intervallock WHERE NOT paused"
_UNREADABLE = (
    f"{_NAMES} AND next_run_at < {_EARLIEST} UNION ALL {_NAMES} AND next_run_at > {_LATEST}"
)


class NextTick(NamedTuple):
    now: datetime
    at: datetime | None
    #: When the newest run was added for which a due tick waits, under the policy "all".
    held_up_since: datetime | None


def look(using: str, ignored: Collection[int], after: datetime = instants.EARLIEST) -> NextTick:
    """Ticks up to `after` are passed over."""
    [row] = database(using).run(_LOOK, ignored=[*ignored], after=after)
    return NextTick._make(value and instants.from_database(value) for value in row)


def tick(using: str, now: datetime, ignored: set[int]) -> int:
    """Counts the due schedules of one batch. Those that are not ours to tick join `ignored`."""
    db = database(using)
    with db.transaction():
        schedules = db.load(IntervalLock, _LOCK_DUE, ignored=ignored, until=now)
        # Ask under the lock: the last statement's snapshot may lack a run that was just added.
        ids = [schedule.id for schedule in schedules]
        busy = {pk for (pk,) in db.run(_WITH_UNFINISHED_RUN, ids=ids)}
        advanced, runs = [], []
        for schedule in schedules:
            if not _is_ours(schedule):
                ignored.add(schedule.id)
                continue
            if schedule.catch_up == "all" and schedule.id in busy:
                continue
            try:
                registry.declared(schedule.method)
                params = payloads.encode_params(schedule.params, payloads.NO_SIZE_LIMIT)
                changes, instant = _advance(schedule, now, schedule.id in busy)
            except (InvalidValue, Misconfigured, OverflowError) as error:
                _report(schedule.name, error)
                ignored.add(schedule.id)
                continue
            advanced.append({"id": schedule.id, **changes})
            if instant:
                runs.append((schedule, instant, params))
        db.update_each(_ADVANCE, advanced)
        add_runs(using, runs)
    return len(schedules)


def report_unreadable(using: str) -> None:
    """Logs the schedules that `tick` never sees."""
    for (name,) in database(using).run(_UNREADABLE):
        _report(name, "its next_run_at is out of range. Set it to the present with update().")


def add_runs(
    using: str, runs: Sequence[tuple[IntervalLock, datetime, payloads.Encoded]]
) -> list[int]:
    """The caller has locked the schedules. Unique indexes refuse a second job for one tick."""
    if not runs:
        return []
    schedules, ticks, params = map(list, zip(*runs, strict=True))
    handlers = [registry.declared(schedule.method) for schedule in schedules]
    now = database(using).now()
    new = NewJobs(
        [handler.method for handler in handlers],
        params,
        [
            handler.priority if schedule.priority is None else schedule.priority
            for schedule, handler in zip(schedules, handlers, strict=True)
        ],
        due=[min(tick, now) for tick in ticks],
        # Count from now, so that a run which catches up still gets its chance.
        expires=[
            handler.expires and handler.expires + max(now - tick, NOW)
            for tick, handler in zip(ticks, handlers, strict=True)
        ],
        timeout=[schedule.timeout for schedule in schedules],
        interval_lock_id=[schedule.id for schedule in schedules],
        tick=ticks,
    )
    wakeups.send(using, *{handler.method for handler in handlers})
    return new.rows(now).insert_new(using, Job)


def _advance(
    schedule: IntervalLock, now: datetime, is_busy: bool
) -> tuple[dict[str, Any], datetime | None]:
    """The changes to a due schedule, and the tick to run, if any."""
    rule, first = schedule.rule, instants.aware(schedule.next_run_at)
    if schedule.catch_up == "all":
        last, noticed = first, 1
    else:
        last = recurrence.latest_tick(rule, first, now)
        # Ticks that are more than a lease late count as one, or as none.
        cutoff, noticed = now - conf().lease, 0
        instant = first if first > cutoff else rule.next_after(cutoff)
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


def _report(name: str, cause: object) -> None:
    logger.error("The schedule %s cannot tick: %s", quote(name), cause)


def _is_ours(schedule: IntervalLock) -> bool:
    is_declared = schedule.declared_by is None or schedule.name in definitions.entries()
    return is_declared and schedule.method in registry.entries()
