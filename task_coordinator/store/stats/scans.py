"""Bounded reads of the job table, for those who watch it.

Both indexes that hold a status go on by method. So a read hops from one method to the next, and
takes a limited run of each. The ORM can express neither, hence the SQL.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from django.db import connections, transaction

from task_coordinator.db import clock, sql
from task_coordinator.store import tables
from task_coordinator.values.statuses import FINAL, Status

_NO_LIMIT = 2**62
_CLAIM_ORDER = "(-priority), run_at, id"
_SHUNNED = ("seqscan", "bitmapscan", "sort", "incremental_sort", "hashjoin", "mergejoin")


@contextmanager
def following_indexes(using: str) -> Iterator[None]:
    """For reads alone. A queue's statistics are always stale, so the planner is left no choice."""
    if connections[using].vendor != "postgresql":
        yield
        return
    names = ["jit", *(f"enable_{plan}" for plan in _SHUNNED)]
    with transaction.atomic(using), connections[using].cursor() as cursor:
        cursor.execute("SELECT " + ", ".join(f"set_config('{n}', 'off', true)" for n in names))
        yield
        # Inside a caller's transaction, only a rollback ends the settings.
        transaction.set_rollback(True, using)


def methods(using: str, status: str) -> list[str]:
    """The methods that have a job in this status."""
    first = f"SELECT method FROM {tables.JOB} WHERE {_having(status)} {{}} ORDER BY method LIMIT 1"
    statement = f"""WITH RECURSIVE hop(name) AS (
            SELECT ({first.format("")})
            UNION ALL SELECT ({first.format("AND method > name")}) FROM hop WHERE name IS NOT NULL)
        SELECT name FROM hop WHERE name IS NOT NULL"""
    return [name for (name,) in query(using, statement)]


def ready_since(using: str) -> dict[str, datetime]:
    """For each method, when its oldest ready job was due: the oldest of each priority's first."""
    first = f"""(SELECT id FROM {tables.JOB} WHERE status = 'ready' {{}}
        ORDER BY method, {_CLAIM_ORDER} LIMIT 1)"""
    lower = first.format("AND method = head.method AND (-priority) > (-head.priority)")
    following = f"COALESCE({lower}, {first.format('AND method > head.method')})"
    # No joins: on a table that it believes empty, the planner would read all of it for each hop.
    statement = f"""WITH RECURSIVE hop(pk) AS (
            SELECT {first.format("")}
            UNION ALL SELECT (SELECT {following} FROM {tables.JOB} AS head WHERE head.id = pk)
                FROM hop WHERE pk IS NOT NULL)
        SELECT method, min(run_at) FROM {tables.JOB}
        WHERE id {sql.dialect(connections[using]).one_of("SELECT pk FROM hop")} GROUP BY method"""
    return {method: clock.from_database(due) for method, due in query(using, statement)}


def overdue(using: str, now: datetime, most: int) -> dict[str, tuple[int, datetime]]:
    """For each method, how many due jobs nobody has promoted, and when the oldest was due."""
    statement = f"""SELECT method, count(*), min(run_at) FROM (
            SELECT method, run_at FROM {tables.JOB} WHERE status = 'scheduled' AND run_at <= %(due)s
            ORDER BY run_at LIMIT %(most)s) AS late GROUP BY method"""
    rows = query(using, statement, due=now, most=most)
    return {method: (count, clock.from_database(due)) for method, count, due in rows}


@dataclass(frozen=True)
class Scan:
    """Jobs in one status: at most `each` of a method, the latest to end, and `total` in all."""

    using: str
    status: str
    methods: Sequence[str]
    #: These bound the time at which a job ended.
    since: datetime | None = None
    until: datetime | None = None
    each: int = _NO_LIMIT
    total: int = _NO_LIMIT

    def counts(self) -> dict[str, int]:
        return dict(self.select("SELECT method, count(*) FROM {} GROUP BY method", "method"))

    def counts_by_minute(self) -> list[tuple[str, datetime, int]]:
        minute = "date_trunc('minute', finished_at)"
        if connections[self.using].vendor == "sqlite":
            minute = "substr(finished_at, 1, 16)"
        statement = f"SELECT method, {minute}, count(*) FROM {{}} GROUP BY 1, 2"
        rows = self.select(statement, "method, finished_at")
        return [(method, clock.from_database(start), count) for method, start, count in rows]

    def first_end(self) -> datetime | None:
        rows = self.select("SELECT min(finished_at) FROM {}", "finished_at", "finished_at", each=1)
        return clock.from_database(rows[0][0]) if rows and rows[0][0] else None

    def latest(self, count: int) -> list[tuple[datetime, int]]:
        """The ends and ids of those that ended last."""
        # Jobs that ended together keep their order in the index, or pages would overlap.
        place = "-id" if connections[self.using].vendor == "sqlite" else "row_number() OVER ()"
        statement = f"SELECT * FROM {{}} ORDER BY finished_at DESC, {place} LIMIT {count:d}"
        return self.select(statement, "finished_at, id", each=count)

    def next_to_run(self, count: int) -> list[int]:
        """Ready jobs as they are claimed. No index orders the others, so `total` must be set."""
        if self.status == "ready":
            statement = f"SELECT id FROM {{}} ORDER BY {_CLAIM_ORDER} LIMIT {count:d}"
            rows = self.select(statement, "priority, run_at, id", _CLAIM_ORDER, each=count)
        else:
            statement = f"SELECT id FROM {{}} ORDER BY run_at, id LIMIT {count:d}"
            rows = self.select(statement, "run_at, id")
        return [pk for (pk,) in rows]

    def run_times(self) -> list[tuple[str, timedelta]]:
        statement = "SELECT * FROM {} WHERE started_at IS NOT NULL"
        rows = self.select(statement, "method, started_at, finished_at")
        return [(method, clock.aware(end) - clock.aware(start)) for method, start, end in rows]

    def select(self, statement: str, columns: str, order: str = "", each: int = 0) -> list[Any]:
        """Runs a statement in which `{}` is a table, `found`, of these columns of the jobs."""
        if not self.methods:
            return []
        connection = connections[self.using]
        dialect = sql.dialect(connection)
        if not order and self.status != "ready":
            # Of the unfinished too: only the index on status gives this order.
            order = "finished_at DESC" if self.status in FINAL else "finished_at"
        run = f"""FROM {tables.JOB} WHERE {_having(self.status)} AND method = value
            {"AND finished_at >= %(since)s" if self.since else ""}
            {"AND finished_at < %(until)s" if self.until else ""}
            {order and f"ORDER BY {order}"} LIMIT %(each)s"""
        names = f"(SELECT value FROM {dialect.each('methods', 'text')}) AS names"
        joined = f"LATERAL (SELECT {columns} {run}) AS run"
        if dialect is sql.SQLITE:
            joined = f"{tables.JOB} WHERE id IN (SELECT id {run})"
        return query(
            self.using,
            statement.format(
                f"(SELECT {columns} FROM {names} CROSS JOIN {joined} LIMIT %(total)s) AS found"
            ),
            methods=sql.array(connection, self.methods),
            since=self.since,
            until=self.until,
            each=each or self.each,
            total=self.total,
        )


def query(using: str, statement: str, **params: Any) -> list[Any]:
    connection = connections[using]
    for name, value in params.items():
        if isinstance(value, datetime):
            params[name] = clock.for_database(value, connection)
    rows = sql.run(connection, statement, params)
    if connection.vendor != "sqlite":
        return rows
    return [[v.replace(tzinfo=UTC) if isinstance(v, datetime) else v for v in row] for row in rows]


def _having(status: str) -> str:
    # SQLite uses a partial index only if the query repeats its condition.
    condition = f"status = '{Status(status).value}'"
    return condition if status == "ready" else f"{condition} AND NOT (status = 'ready')"
