"""Finds blocked jobs that nothing would ever move on, and sends them back to the promoter.

Whoever takes a job away leaves a mark on those that wait for it. A caller under REPEATABLE READ
cannot see those that came after its snapshot, and a DELETE in plain SQL marks none.
"""

from collections.abc import Iterator
from functools import cache

from django.db import connections

from task_coordinator.db import batching, sql
from task_coordinator.store import tables, wakeups


def sweep(using: str) -> Iterator[int]:
    """Yields the marks that each batch left. One too many only makes the promoter look again."""
    connection = connections[using]
    for find, mark in _statements(sql.dialect(connection)):
        # Finding none takes no lock, which on SQLite would hold up every writer.
        while ids := [pk for (pk,) in sql.run(connection, find, {})]:
            with sql.writing(using):
                marked = len(sql.run(connection, mark, {"ids": sql.array(connection, ids)}))
                wakeups.send(connection, wakeups.PROMOTE)
            yield marked
            if marked < batching.ROWS:
                break


@cache
def _statements(dialect: sql.Dialect) -> list[tuple[str, str]]:
    """Each search starts from the blocked jobs, so that history costs it nothing."""
    job, links = tables.JOB, "task_coordinator_dependency"
    blocked = f"{job} WHERE status = 'blocked' AND NOT (status = 'ready')"
    given = dialect.among("ids")

    def mark(table: str, column: str, value: str) -> str:
        waits = f"""SELECT id FROM {table} WHERE id {given} AND {column} || '' = 'waiting'
            {dialect.skip_locked}"""
        return f"""UPDATE {table} SET {column} = '{value}'
            WHERE id {dialect.one_of(waits)} RETURNING id"""

    # Grouped by an expression, or the planner might walk every key's history for its order.
    without_holder = f"""SELECT oldest FROM (
            SELECT serial_key || '' AS name, min(id) AS oldest FROM {blocked} AND turn IS NOT NULL
            GROUP BY 1) AS line
        WHERE (SELECT id FROM {job} WHERE serial_key = line.name AND turn = 'held') IS NULL
            AND (SELECT turn FROM {job} WHERE id = line.oldest) = 'waiting'
        LIMIT %(batch)s"""
    without_parent = f"""SELECT id FROM {links}
        WHERE job_id {dialect.one_of(f"SELECT id FROM {blocked} AND turn IS NULL")}
        AND state || '' = 'waiting' AND (SELECT 1 FROM {job} WHERE {job}.id = parent_id) IS NULL
        LIMIT %(batch)s"""
    return [
        (without_holder, mark(job, "turn", "asking")),
        (without_parent, mark(links, "state", "check")),
    ]
