"""Finds blocked jobs that nothing would ever move on, and marks them for the promoter.

Whoever takes a job away leaves a mark on those that wait for it. But a caller under REPEATABLE READ
cannot see those that came after its snapshot, and a DELETE in plain SQL marks none. Each search
starts from the blocked jobs, so that history costs it nothing.
"""

from collections.abc import Callable, Iterator

from task_coordinator.db import batching, database
from task_coordinator.store import querysets, transitions
from task_coordinator.store.waiting import dependencies
from task_coordinator.values.statuses import Need, Status, Turn, sql_is

_BLOCKED = f"task_coordinator_job WHERE {sql_is(Status.BLOCKED)}"

# Grouped by an expression, or the planner might walk every key's history for its order.
_IN_LINE_WITHOUT_HOLDER = f"""SELECT oldest FROM (
        SELECT serial_key || '' AS name, min(id) AS oldest FROM {_BLOCKED} AND turn IS NOT NULL
        GROUP BY 1) AS line
    WHERE (SELECT id FROM task_coordinator_job
            WHERE serial_key = line.name AND turn = '{Turn.HELD}') IS NULL
        AND (SELECT turn FROM task_coordinator_job WHERE id = line.oldest) = '{Turn.WAITING}'
    LIMIT :batch"""
_WITHOUT_PARENT = f"""SELECT id FROM task_coordinator_dependency
    WHERE job_id = ANY(ARRAY(SELECT id FROM {_BLOCKED} AND turn IS NULL))
        AND state || '' = '{Need.WAITING}'
        AND (SELECT 1 FROM task_coordinator_job AS job WHERE job.id = parent_id) IS NULL
    LIMIT :batch"""


def sweep(using: str) -> Iterator[int]:
    """Yields the marks that each batch left. One too many only makes the promoter look again."""
    yield from _sweep(using, _IN_LINE_WITHOUT_HOLDER, _ask_for_turn)
    yield from _sweep(using, _WITHOUT_PARENT, dependencies.check_again)


def _sweep(using: str, search: str, mark: Callable[[str, list[int]], int]) -> Iterator[int]:
    db = database(using)
    # Search outside a transaction, which on SQLite would hold up every writer.
    while ids := [pk for (pk,) in db.run(search)]:
        with db.transaction():
            marked = mark(using, ids)
        yield marked
        if marked < batching.ROWS:
            return


def _ask_for_turn(using: str, ids: list[int]) -> int:
    locked = querysets.lock_skipping(querysets.jobs(using).filter(id__in=ids))
    return len(transitions.ASK.apply(using, [*locked.values_list("id", flat=True)]))
