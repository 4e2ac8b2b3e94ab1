"""Adds jobs."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from typing import Any, TypeAlias

from django.db import connections

from task_coordinator.config.conf import conf
from task_coordinator.db import clock, sql
from task_coordinator.exceptions import InvalidValue
from task_coordinator.store import tables, transitions, wakeups
from task_coordinator.store.jobs import keys
from task_coordinator.store.jobs.rows import Rows, derive, job_builder
from task_coordinator.store.waiting import dependencies
from task_coordinator.values.durations import MICROSECOND
from task_coordinator.values.payloads import Encoded

#: A time, or a delay from the database's present.
Due: TypeAlias = datetime | timedelta
Key: TypeAlias = str | list[str | None] | None

KEYS = ("idempotency_key", "dedupe_key", "serial_key")


@dataclass(slots=True)
class NewJobs:
    """Jobs of one method, already validated. A list holds a value for each job."""

    method: str
    params: list[Encoded]
    due: Due | list[Due]
    priority: int
    timeout: timedelta | None
    expires: timedelta | None
    idempotency_key: Key = None
    dedupe_key: Key = None
    serial_key: Key = None
    #: The ids of the jobs to wait for, and whether each must succeed.
    parents: dict[int, bool] | None = None


def add(using: str, new: NewJobs) -> list[tables.Job]:
    if not new.params:
        return []
    connection = connections[using]
    if _fits_one_statement(connection, new) and (jobs := _add_one(connection, new)):
        return jobs
    with sql.writing(using):
        needs, missing = dependencies.hold_parents(using, new.parents or {})
        rows = _rows(using, new, has_needs=any(need != "met" for need in needs.values()))
        if not missing:
            if new.idempotency_key:
                jobs, added = keys.add_idempotent(using, rows)
            elif new.dedupe_key:
                jobs, added = keys.add_deduplicated(using, rows)
            else:
                added = rows.columns["id"] = rows.insert(using, tables.Job)
                jobs = rows.as_jobs(using)
            dependencies.add(using, added, new.method, new.priority, new.parents or {}, needs)
            statuses = set(rows.each("status"))
            wakeups.send(connection, *{_topic(status, new.method) for status in statuses})
            return jobs
    # A call that is repeated gets its first answer, though the parents have since been pruned.
    if twins := keys.existing(using, rows):
        return twins
    # Raised outside the block, so that the caller's transaction stays usable.
    raise InvalidValue(
        f"There is no job {missing[0]} to wait for in the database {using!r}."
        " It may have been pruned or deleted."
    )


def _fits_one_statement(connection: Any, new: NewJobs) -> bool:
    if len(new.params) > 1 or new.parents or new.dedupe_key or connection.vendor != "postgresql":
        return False
    return not new.idempotency_key or keys.is_held_by_index(new.method)


def _rows(using: str, new: NewJobs, has_needs: bool) -> Rows:
    now = clock.now(using)
    run_at = derive(lambda due: now + due if isinstance(due, timedelta) else due, new.due)
    status = derive(transitions.add, run_at, new.serial_key, has_needs, now)
    in_line = new.serial_key and not has_needs
    return Rows(
        len(new.params),
        method=new.method,
        params=new.params,
        priority=new.priority,
        timeout=new.timeout,
        created_at=now,
        run_at=run_at,
        status=status,
        turn=derive(lambda it: "asking" if it == "blocked" else None, status) if in_line else None,
        expires_at=new.expires and derive(lambda due: due + new.expires, run_at),
        idempotency_key=new.idempotency_key,
        dedupe_key=new.dedupe_key,
        serial_key=new.serial_key,
    )


def _add_one(connection: Any, new: NewJobs) -> list[tables.Job]:
    """The commonest call, in one round trip. It adds nothing if the job has a twin."""
    values: dict[str, Any] = {"method": new.method, "params": new.params[0]}
    values["priority"] = new.priority
    for name in ("timeout", *KEYS):
        if (value := getattr(new, name)) is not None and (value := _only(value)) is not None:
            values[name] = value
    params = values.copy()
    if isinstance(due := _only(new.due), datetime):
        params["run_at"] = due
    elif due:
        params["delay"] = due // MICROSECOND
    if new.expires:
        params["expires"] = new.expires // MICROSECOND
    rows = sql.run(connection, _add_one_sql(tuple(params)), params, prepare=True)
    if not rows:
        return []
    pk, status, turn, created_at, due_at = rows[0]
    # The promoter's next poll comes soon enough for a job that is due after it.
    if status != "scheduled" or due_at - created_at < 2 * conf().poll_interval:
        wakeups.send(connection, _topic(status, new.method))
    created_at, due_at = clock.aware(created_at), clock.aware(due_at)
    values |= {"id": pk, "status": status, "turn": turn}
    values |= {"created_at": clock.for_users(created_at), "run_at": clock.for_users(due_at)}
    if new.expires:
        values["expires_at"] = clock.for_users(due_at + new.expires)
    return [job_builder(connection.alias, values, ())(())]


@cache
def _add_one_sql(given: tuple[str, ...]) -> str:
    """A statement for each set of options, so that a job pays for none that it does not use."""
    now, later = sql.POSTGRESQL.now, sql.POSTGRESQL.later
    due = "%(run_at)s::timestamptz" if "run_at" in given else now
    if "delay" in given:
        # In microseconds, as an interval's days would follow the session's clock changes.
        due = later(now, "%(delay)s::bigint")
    columns = {name: f"%({name})s" for name in given if name not in ("delay", "expires")}
    columns |= {"created_at": now, "run_at": due}
    columns |= transitions.add_sql(
        "false" if due == now else f"{due} > {now}", "serial_key" in given
    )
    if "expires" in given:
        columns["expires_at"] = later(due, "%(expires)s::bigint")
    may_have_twin = "idempotency_key" in given
    return f"""INSERT INTO {tables.JOB} ({", ".join(columns)})
        VALUES ({", ".join(columns.values())}) {"ON CONFLICT DO NOTHING" if may_have_twin else ""}
        RETURNING id, status, turn, created_at, run_at"""


def _only(column: Any) -> Any:
    return column[0] if isinstance(column, list) else column


def _topic(status: str, method: str) -> str:
    return method if status == "ready" else wakeups.PROMOTE
