"""Advances due schedules and adds their jobs, in one transaction."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from datetime import datetime
from functools import cache
from typing import NamedTuple

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from task_coordinator.config import definitions, registry
from task_coordinator.config.conf import conf
from task_coordinator.config.options import Misconfigured
from task_coordinator.db import batching, clock, sql
from task_coordinator.exceptions import InvalidValue
from task_coordinator.store import tables, transitions, wakeups
from task_coordinator.store.jobs.rows import Rows
from task_coordinator.values import payloads, recurrence
from task_coordinator.values.spelling import quote

logger = logging.getLogger("task_coordinator")

_SCHEDULES = "task_coordinator_intervallock"
_UNFINISHED_RUNS = f"{tables.JOB} WHERE interval_lock_id IS NOT NULL AND finished_at IS NULL"
_ITS_RUN = f"{_UNFINISHED_RUNS} AND interval_lock_id = schedule.id"
# Beyond these lie times that PostgreSQL holds and Python cannot read, such as "infinity".
_EARLIEST, _LATEST = "'1000-01-01'", "'9000-01-01'"


class Outlook(NamedTuple):
    now: datetime
    next_tick: datetime | None
    #: When the newest run was added for which a due tick waits, under the policy "all".
    held_up_since: datetime | None


def look(using: str, ignored: Collection[int], after: datetime = clock.EVER) -> Outlook:
    """Ticks up to `after` are passed over."""
    connection = connections[using]
    params = {
        "ignored": sql.array(connection, [*ignored]),
        "after": clock.for_database(after, connection),
    }
    [(now, *instants)] = sql.run(connection, _look_sql(sql.dialect(connection)), params)
    instant, since = (value and clock.from_database(value) for value in instants)
    return Outlook(clock.from_database(now), instant, since)


def next_tick(using: str, ignored: Collection[int]) -> datetime | None:
    return look(using, ignored).next_tick


def tick(using: str, now: datetime, ignored: set[int]) -> int:
    """Counts the due schedules of one batch. Those that are not ours to tick join `ignored`."""
    with sql.writing(using) as connection:
        due = {
            "ignored": sql.array(connection, [*ignored]),
            "batch": batching.ROWS,
            "until": clock.for_database(now, connection),
        }
        statement = _lock_sql(sql.dialect(connection))
        schedules = list(tables.IntervalLock.objects.raw(statement, due, using=using))
        # Asked under the lock: the last statement's snapshot may lack a run that was just added.
        busy = _running(connection, [schedule.id for schedule in schedules])
        changes, runs = {}, []
        for schedule in schedules:
            if not _is_ours(schedule):
                ignored.add(schedule.id)
                continue
            if schedule.catch_up == "all" and schedule.id in busy:
                continue
            try:
                registry.declared(schedule.method)
                params = payloads.encode_params(schedule.params, payloads.NO_SIZE_LIMIT)
                changes[schedule.id], instant = _advance(schedule, now, schedule.id in busy)
            except (InvalidValue, Misconfigured, OverflowError) as error:
                _report(schedule.name, error)
                ignored.add(schedule.id)
                continue
            if instant:
                runs.append((schedule, instant, params))
        sql.update_each(using, tables.IntervalLock, changes)
        add_runs(using, runs)
    return len(schedules)


def report_unreadable(using: str) -> None:
    """Logs the schedules that `tick` never sees."""
    names = f"SELECT name FROM {_SCHEDULES} WHERE NOT paused AND next_run_at"
    statement = f"{names} < {_EARLIEST} UNION ALL {names} > {_LATEST}"
    for (name,) in sql.run(connections[using], statement, {}):
        _report(name, "its next_run_at is out of range. Set it to the present with update().")


def add_runs(
    using: str, runs: Sequence[tuple[tables.IntervalLock, datetime, payloads.Encoded]]
) -> list[int]:
    """The caller has locked the schedules. Unique indexes refuse a second job for one tick."""
    if not runs:
        return []
    schedules, instants, params = map(list, zip(*runs, strict=True))
    handlers = [registry.declared(schedule.method) for schedule in schedules]
    pairs = list(zip(schedules, handlers, strict=True))
    now = clock.now(using)
    wakeups.send(connections[using], *{handler.method for handler in handlers})
    return Rows(
        len(runs),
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
    rule, first = schedule.rule, clock.aware(schedule.next_run_at)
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


def _is_ours(schedule: tables.IntervalLock) -> bool:
    is_declared = schedule.declared_by is None or schedule.name in definitions.entries()
    return is_declared and schedule.method in registry.entries()


def _running(connection: BaseDatabaseWrapper, ids: Sequence[int]) -> set[int]:
    """Those of the schedules that have an unfinished run."""
    params = {"ids": sql.array(connection, ids)}
    return {pk for (pk,) in sql.run(connection, _running_sql(sql.dialect(connection)), params)}


# By hand, as building these three as querysets would delay each run by milliseconds.
@cache
def _look_sql(dialect: sql.Dialect) -> str:
    return f"""SELECT {dialect.now},
        (SELECT next_run_at FROM {_ticking(dialect)} AND next_run_at > %(after)s
            ORDER BY next_run_at LIMIT 1),
        (SELECT max((SELECT created_at FROM {_ITS_RUN})) FROM {_SCHEDULES} AS schedule
            WHERE NOT paused AND next_run_at <= {dialect.now} AND catch_up = 'all')"""


@cache
def _lock_sql(dialect: sql.Dialect) -> str:
    lock = "FOR NO KEY UPDATE SKIP LOCKED" if dialect is sql.POSTGRESQL else ""
    return f"""SELECT * FROM {_ticking(dialect)} AND next_run_at <= %(until)s
        ORDER BY next_run_at LIMIT %(batch)s {lock}"""


@cache
def _running_sql(dialect: sql.Dialect) -> str:
    ids = dialect.among("ids")
    return f"SELECT interval_lock_id FROM {_UNFINISHED_RUNS} AND interval_lock_id {ids}"


def _ticking(dialect: sql.Dialect) -> str:
    # Under "all" a tick waits for the last run, where the other policies skip it.
    return f"""{_SCHEDULES} AS schedule
        WHERE NOT paused AND next_run_at BETWEEN {_EARLIEST} AND {_LATEST}
        AND id NOT IN (SELECT value FROM {dialect.each("ignored", "bigint")})
        AND (catch_up <> 'all' OR (SELECT 1 FROM {_ITS_RUN}) IS NULL)"""
