"""Serial keys: one job of a key has the turn, and the other due ones wait in line, blocked.

A key is reviewed after a job has joined its line, and after its holder has ended. Both leave a
mark on the job's own row. The invariant: while a line has a job that is only `waiting`, its key
has a holder or a job that is `asking`. So no event can be missed.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from task_coordinator.db import sql
from task_coordinator.store import tables, transitions, wakeups

MARKS = ("asking", "held")


def review(connection: BaseDatabaseWrapper, marked: Mapping[int, str]) -> int:
    """Passes on the free turns of marked, locked jobs' keys. Counts the marks that it cleared."""
    if not marked:
        return 0
    keys = set(marked.values())
    holders = {pk: key for pk, key in _run(connection, "holders", keys) if pk not in marked}
    free = keys - set(holders.values())

    # A line may be left to wait only behind a holder that is unfinished and not being deleted.
    settled = {holders[pk] for (pk,) in _run(connection, "share", holders)}
    # If the head of a line is locked, the whole key is passed over, never only that job.
    heads = dict(_run(connection, "heads", free))
    taking = dict(_run(connection, "lock_heads", heads))
    settled |= free - {key for pk, key in heads.items() if pk not in taking}

    # One mark is enough to bring a key back, and more would crowd other keys out of the batch.
    kept = {key: pk for pk, key in marked.items() if key not in settled}
    _run(connection, "clear", marked.keys() - kept.values() - taking.keys())
    _run(connection, "take", taking)
    wakeups.send(connection, *set(taking.values()))
    return len(marked) - len(kept)


def give_up(using: str, ids: Sequence[int]) -> None:
    """Takes jobs out of their lines. The caller has locked them FOR UPDATE."""
    in_line = tables.jobs(using).filter(id__in=ids, turn__isnull=False)
    if not (places := set(in_line.values_list("serial_key", "turn"))):
        return
    in_line.update(turn=None)
    if keys := sorted({key for key, turn in places if key and turn in MARKS}):
        _run(connections[using], "pass_mark", keys)
        wakeups.send(connections[using], wakeups.PROMOTE)


def _run(
    connection: BaseDatabaseWrapper, name: str, values: Collection[int] | Collection[str]
) -> list[Any]:
    if not values:
        return []
    statement = _statements(sql.dialect(connection))[name]
    return sql.run(connection, statement, {"each": sql.array(connection, list[Any](values))})


@cache
def _statements(dialect: sql.Dialect) -> dict[str, str]:
    """Hand-written, since a review stands between the end of one job and the start of the next."""
    job, now, lock = tables.JOB, dialect.now, dialect.skip_locked
    ids = f"id {dialect.among('each')}"
    share = dialect.key_share and f"{dialect.key_share} SKIP LOCKED"

    def per_key(subquery: str) -> str:
        return f"id {dialect.one_of(f'SELECT {subquery} FROM ' + dialect.each('each', 'text'))}"

    def first(condition: str, locking: str = "") -> str:
        return f"""(SELECT id FROM {job} WHERE serial_key = value AND finished_at IS NULL
            AND ({condition}) ORDER BY finished_at, run_at, id LIMIT 1 {locking})"""

    holder = f"(SELECT id FROM {job} WHERE serial_key = value AND turn = 'held')"
    in_line = "status || '' = 'blocked' AND turn IS NOT NULL"
    # A due job counts even before it has been promoted, or a younger one could overtake it.
    # The search ends at a job that is not due, however many lie behind it.
    head = first(f"{in_line} OR status || '' = 'scheduled'")
    may_take = f"({in_line} OR status || '' = 'scheduled' AND run_at <= {now})"
    # Any job in the line can bear the mark. If all are locked, one of them may yet be rolled back.
    last_resort = first("turn = 'waiting'", lock.removesuffix("SKIP LOCKED"))
    heir = f"COALESCE({first(in_line, lock)}, {last_resort})"
    take = ", ".join(f"{name} = '{value}'" for name, value in transitions.take_turn().items())
    return {
        "holders": f"SELECT id, serial_key FROM {job} WHERE {per_key(holder)}",
        "share": f"""SELECT id FROM {job}
            WHERE {ids} AND turn || '' = 'held' AND finished_at IS NULL {share}""",
        "heads": f"SELECT id, serial_key FROM {job} WHERE {per_key(head)} AND {may_take}",
        "lock_heads": f"SELECT id, method FROM {job} WHERE {ids} AND {may_take} {lock}",
        "clear": f"""UPDATE {job} SET turn = CASE WHEN finished_at IS NULL THEN 'waiting' END
            WHERE {ids} RETURNING id""",
        "take": f"UPDATE {job} SET {take} WHERE {ids} RETURNING id",
        "pass_mark": f"UPDATE {job} SET turn = 'asking' WHERE {per_key(heir)} RETURNING id",
    }
