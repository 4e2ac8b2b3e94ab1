"""Bounded reads of the job table, for those who watch it.

Both indexes that hold a status go on by method. So a read is a loose index scan, from one method
to the next, and takes a limited run of each. The ORM can express neither, hence the SQL.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from task_coordinator.db import database
from task_coordinator.values import instants
from task_coordinator.values.statuses import FAILURES, FINAL, Need, Status, sql_is, sql_list

_NO_LIMIT = 2**62
_CLAIM_ORDER = "(-priority), run_at, id"


def methods(using: str, status: str) -> list[str]:
    """The methods that have a job in this status."""
    jobs = f"SELECT method FROM task_coordinator_job WHERE {sql_is(status)}"
    statement = f"""WITH RECURSIVE hop(name) AS (
            SELECT ({jobs} ORDER BY method LIMIT 1)
            UNION ALL SELECT ({jobs} AND method > name ORDER BY method LIMIT 1)
            FROM hop WHERE name IS NOT NULL)
        SELECT name FROM hop WHERE name IS NOT NULL"""
    return [name for (name,) in database(using).run(statement)]


def ready_since(using: str) -> dict[str, datetime]:
    """For each method, when its oldest ready job was due: the oldest of each priority's first."""
    ready = f"SELECT id FROM task_coordinator_job WHERE {sql_is(Status.READY)}"
    first = f"ORDER BY method, {_CLAIM_ORDER} LIMIT 1"
    statement = f"""WITH RECURSIVE hop(pk) AS (
            SELECT ({ready} {first})
            UNION ALL SELECT (
                SELECT COALESCE(
                    ({ready} AND method = head.method AND (-priority) > (-head.priority) {first}),
                    ({ready} AND method > head.method {first}))
                FROM task_coordinator_job AS head WHERE head.id = pk)
            FROM hop WHERE pk IS NOT NULL)
        SELECT method, min(run_at) FROM task_coordinator_job
        WHERE id = ANY(ARRAY(SELECT pk FROM hop)) GROUP BY method"""
    return {method: instants.from_database(due) for method, due in database(using).run(statement)}


def overdue(using: str, now: datetime, most: int) -> dict[str, tuple[int, datetime]]:
    """For each method, how many due jobs nobody has promoted, and when the oldest was due."""
    statement = f"""SELECT method, count(*), min(run_at) FROM (
            SELECT method, run_at FROM task_coordinator_job
            WHERE status = '{Status.SCHEDULED}' AND run_at <= :due ORDER BY run_at LIMIT :most
        ) AS late GROUP BY method"""
    rows = database(using).run(statement, due=now, most=most)
    return {method: (count, instants.from_database(due)) for method, count, due in rows}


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
        statement = (
            "SELECT method, date_trunc('minute', finished_at), count(*) FROM {} GROUP BY 1, 2"
        )
        rows = self.select(statement, "method, finished_at")
        return [(method, instants.from_database(start), count) for method, start, count in rows]

    def first_end(self) -> datetime | None:
        rows = self.select("SELECT min(finished_at) FROM {}", "finished_at", "finished_at", each=1)
        return instants.from_database(rows[0][0]) if rows and rows[0][0] else None

    def latest(self, count: int) -> list[tuple[datetime, int]]:
        """The ends and ids of those that ended last."""
        # Jobs that ended together keep their order in the index, or pages would overlap.
        statement = (
            f"SELECT * FROM {{}} ORDER BY finished_at DESC, row_number() OVER () LIMIT {count:d}"
        )
        return self.select(statement, "finished_at, id", each=count)

    def next_to_run(self, count: int) -> list[int]:
        """Ready jobs as they are claimed. No index orders the others, so `total` must be set."""
        if self.status == Status.READY:
            statement = f"SELECT id FROM {{}} ORDER BY {_CLAIM_ORDER} LIMIT {count:d}"
            rows = self.select(statement, "priority, run_at, id", _CLAIM_ORDER, each=count)
        else:
            statement = f"SELECT id FROM {{}} ORDER BY run_at, id LIMIT {count:d}"
            rows = self.select(statement, "run_at, id")
        return [pk for (pk,) in rows]

    def run_times(self) -> list[tuple[str, timedelta]]:
        statement = "SELECT * FROM {} WHERE started_at IS NOT NULL"
        rows = self.select(statement, "method, started_at, finished_at")
        return [
            (method, instants.aware(end) - instants.aware(start)) for method, start, end in rows
        ]

    def counts_by_processor(self) -> dict[int, int]:
        return dict(self.select("SELECT processor, count(*) FROM {} GROUP BY 1", "processor"))

    def blocked_by_failures(self, most: int) -> list[tuple[int, int]]:
        """The ids of blocked jobs and their failed parents. The scan may be of either side."""
        if self.status == Status.BLOCKED:
            near, far, far_statuses = "job_id", "parent_id", sql_list(FAILURES)
        else:
            near, far, far_statuses = "parent_id", "job_id", sql_list([Status.BLOCKED])
        statement = f"""SELECT job_id, parent_id FROM task_coordinator_dependency
            WHERE {near} = ANY(ARRAY(SELECT id FROM {{}})) AND needs_success
                AND state <> '{Need.MET}'
                AND (SELECT status FROM task_coordinator_job job WHERE job.id = {far})
                    IN {far_statuses}
            LIMIT {most:d}"""
        return self.select(statement, "id")

    def select(self, statement: str, columns: str, order: str = "", each: int = 0) -> list[Any]:
        """Runs a statement in which `{}` is a table of these columns of the jobs."""
        if not self.methods:
            return []
        if not order and self.status != Status.READY:
            # Order the unfinished by their end too, as only the index on status gives that.
            order = "finished_at DESC" if self.status in FINAL else "finished_at"
        found = f"""(SELECT {columns}
            FROM (SELECT value FROM unnest(:methods::text[]) AS given(value)) AS names
            CROSS JOIN LATERAL (
                SELECT {columns} FROM task_coordinator_job
                WHERE {sql_is(self.status)} AND method = value
                {"AND finished_at >= :since" if self.since else ""}
                {"AND finished_at < :until" if self.until else ""}
                {order and f"ORDER BY {order}"} LIMIT :each) AS taken
            LIMIT :total) AS found"""
        return database(self.using).run(
            statement.format(found),
            methods=[*self.methods],
            since=self.since and instants.aware(self.since),
            until=self.until and instants.aware(self.until),
            each=each or self.each,
            total=self.total,
        )
