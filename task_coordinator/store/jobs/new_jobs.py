"""The one way to build a new job: for a caller, for a schedule's tick, or as a follow-up."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache
from operator import itemgetter
from typing import Any, TypeAlias, TypeVar

from task_coordinator.db import database
from task_coordinator.store import transitions
from task_coordinator.store.rows import Rows, derive
from task_coordinator.values import instants
from task_coordinator.values.durations import MICROSECOND
from task_coordinator.values.payloads import Encoded

T = TypeVar("T")
#: One value for all the jobs, or a list with one for each.
Each: TypeAlias = T | list[T]

KEYS = ("idempotency_key", "dedupe_key", "serial_key")
#: The fields of NewJobs that go into the columns of the same names as they are.
_COLUMNS = (
    "method",
    "params",
    "priority",
    "timeout",
    *KEYS,
    "original_id",
    "interval_lock_id",
    "tick",
)
NOW = timedelta(0)


@dataclass(slots=True)
class NewJobs:
    """Their values have been validated."""

    method: Each[str]
    params: list[Encoded]
    priority: Each[int]
    #: A time, or a delay from the database's present.
    due: Each[datetime | timedelta] = NOW
    #: Counted from the time that a job is due.
    expires: Each[timedelta | None] = None
    timeout: Each[timedelta | None] = None
    idempotency_key: Each[str | None] = None
    dedupe_key: Each[str | None] = None
    serial_key: Each[str | None] = None
    original_id: Each[int | None] = None
    interval_lock_id: Each[int | None] = None
    tick: Each[datetime | None] = None
    #: The ids of the jobs that each waits for, and whether that one must succeed.
    parents: dict[int, bool] = field(default_factory=dict)

    def rows(self, now: datetime, has_needs: bool = False) -> Rows:
        run_at = derive(lambda due: now + due if isinstance(due, timedelta) else due, self.due)
        is_due = derive(now.__ge__, run_at)
        first = derive(transitions.first_status, is_due, derive(bool, self.serial_key), has_needs)
        return Rows(
            len(self.params),
            **{name: getattr(self, name) for name in _COLUMNS},
            created_at=now,
            run_at=run_at,
            expires_at=self.expires and derive(lambda at, e: e and at + e, run_at, self.expires),
            status=derive(itemgetter(0), first),
            turn=self.serial_key and derive(itemgetter(1), first),
        )

    def insert_only_job(self, using: str) -> dict[str, Any] | None:
        """Inserts a single job with no parents, and returns its columns. None if it has a twin.

        The statement reads the clock itself, which saves `rows` and its round trips.
        """
        given = {name: _only(getattr(self, name)) for name in _COLUMNS}
        columns = {name: value for name, value in given.items() if value is not None}
        times: dict[str, Any] = {}
        if isinstance(due := _only(self.due), datetime):
            times["run_at"] = due
        elif due:
            # In microseconds, as an interval's days would follow the session's clock changes.
            times["delay"] = due // MICROSECOND
        if expires := _only(self.expires):
            times["expires"] = expires // MICROSECOND + times.get("delay", 0)
        statement = _insert_one(tuple(columns), tuple(times))
        if not (rows := database(using).run_prepared(statement, **columns, **times)):
            return None
        [(pk, status, turn, created_at, run_at)] = rows
        created_at, run_at = instants.from_database(created_at), instants.from_database(run_at)
        columns |= {"id": pk, "status": status, "turn": turn, "created_at": created_at}
        return columns | {"run_at": run_at, "expires_at": expires and run_at + expires}


@cache
def _insert_one(names: tuple[str, ...], times: tuple[str, ...]) -> str:
    """There is a statement for each set of options, so that a job pays for none that it lacks."""
    now = "statement_timestamp()"
    start = ":run_at::timestamptz" if "run_at" in times else now

    def after(name: str) -> str:
        return f"{start} + :{name}::bigint * interval '1 microsecond'" if name in times else start

    values = {name: f":{name}" for name in names} | {"created_at": now, "run_at": after("delay")}
    if "expires" in times:
        values["expires_at"] = after("expires")
    due, later = (
        [
            f"'{word}'" if word else "NULL"
            for word in transitions.first_status(is_due, "serial_key" in names, False)
        ]
        for is_due in (True, False)
    )
    for column, if_due, if_later in zip(("status", "turn"), due, later, strict=True):
        is_certain = if_due == if_later or values["run_at"] == now
        choice = f"CASE WHEN {values['run_at']} <= {now} THEN {if_due} ELSE {if_later} END"
        values[column] = if_due if is_certain else choice
    return f"""INSERT INTO task_coordinator_job ({", ".join(values)})
        VALUES ({", ".join(values.values())})
        {"ON CONFLICT DO NOTHING" if "idempotency_key" in names else ""}
        RETURNING id, status, turn, created_at, run_at"""


def _only(column: Any) -> Any:
    return column[0] if isinstance(column, list) else column
