"""Moves waiting jobs on: to ready when they are due, or to cancelled."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

from django.db import connections
from django.db.models import QuerySet, Value
from django.db.models.functions import Concat

from task_coordinator import signals
from task_coordinator.db import clock, sql
from task_coordinator.store import tables, transitions, wakeups
from task_coordinator.store.announcements import announce

EXPIRED = "Expired: it did not start in time."
#: The condition of the index on expiry. SQLite uses that index only if a query repeats it.
EXPIRING = "expires_at IS NOT NULL AND status IN ('scheduled', 'blocked', 'ready')"


def promote(using: str, ids: Sequence[int]) -> dict[int, str]:
    """Promotes those of the locked jobs that are due, and returns the new status of each."""
    if not ids:
        return {}
    connection = connections[using]
    dialect = sql.dialect(connection)
    statement = f"""UPDATE {tables.JOB} SET {transitions.promote_sql()}
        WHERE id {dialect.among("ids")} AND status || '' = 'scheduled' AND run_at <= {dialect.now}
        RETURNING id, method, status"""
    rows = sql.run(connection, statement, {"ids": sql.array(connection, ids)})
    topics = {method if status == "ready" else wakeups.PROMOTE for _, method, status in rows}
    wakeups.send(connection, *topics)
    return {pk: status for pk, _, status in rows}


def expire(using: str) -> int:
    with sql.writing(using) as connection:
        dialect = sql.dialect(connection)
        late = f"""SELECT id FROM {tables.JOB} WHERE {EXPIRING} AND expires_at <= {dialect.now}
            ORDER BY expires_at LIMIT %(batch)s {dialect.skip_locked}"""
        ids = [pk for (pk,) in sql.run(connection, late, {})]
        cancel(using, ids, EXPIRED)
    return len(ids)


def cancel(using: str, ids: Sequence[int], reason: str) -> None:
    """Cancels waiting jobs that the caller has locked."""
    if not ids:
        return
    jobs = tables.jobs(using).filter(id__in=ids)
    jobs.update(**transitions.cancel(clock.now(using), reason))
    wakeups.send(connections[using], wakeups.PROMOTE)
    for job in jobs if signals.job_finished.receivers else ():
        announce(using, signals.job_finished, job.pin())


def having(using: str, ids: Collection[int], statuses: Collection[str]) -> QuerySet[tables.Job]:
    """Found by id. Stale statistics would make the index on status look cheaper than that."""
    jobs = tables.jobs(using).alias(unindexed=Concat("status", Value("")))
    return jobs.filter(id__in=ids, unindexed__in=statuses)


def lock_skipping(jobs: QuerySet[tables.Job]) -> QuerySet[tables.Job]:
    """Locks the jobs, and passes over those that a caller's open transaction holds."""
    return jobs.select_for_update(skip_locked=True, no_key=True)


def erase(rows: QuerySet[Any]) -> int:
    """Deletes the app's own bookkeeping, which a global delete receiver would have Django load."""
    return rows._raw_delete(rows.db) or 0


def moved(job: tables.Job, run_at: datetime) -> transitions.Changes:
    """The times of a job that becomes due at `run_at`: its expiry moves with it."""
    shift = run_at - clock.aware(job.run_at)
    return {"run_at": run_at, "expires_at": job.expires_at and clock.aware(job.expires_at) + shift}


def show(job: tables.Job, changes: dict[str, Any]) -> None:
    """Makes an instance agree with changes to its row."""
    for name, value in changes.items():
        vars(job)[name] = clock.for_users(value) if isinstance(value, datetime) else value
