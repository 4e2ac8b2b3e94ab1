"""Serial keys: one job of a key has the turn, and the other due ones wait in line, blocked.

A key is reviewed after a job has joined its line, and after its holder has ended. Both leave a
mark on the job's own row, which stays until a review succeeds, so no event can be missed.
"""

from collections.abc import Collection, Sequence
from functools import cache

from django.db import IntegrityError, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from task_coordinator.store import sql, tables, transitions, wakeups


def review(using: str) -> int:
    """Passes on the turns that are free, and counts the marks that it cleared."""
    try:
        with sql.writing(using) as connection:
            return _review(connection)
    except IntegrityError:
        return 0  # Another promoter gave out a turn first. The marks are still there.


def give_up(using: str, ids: Sequence[int]) -> None:
    """Takes jobs out of their lines. The caller has locked them FOR UPDATE."""
    in_line = tables.jobs(using).filter(id__in=ids, turn__isnull=False)
    keys = {key for key in in_line.values_list("serial_key", flat=True) if key}
    if not keys:
        return
    in_line.update(turn=None)
    connection = connections[using]
    # The marks go with them, so the next in each line asks again. A locked one may yet be
    # rolled back, and waiting for it here is what makes the mark certain.
    heads = [pk for pk, _ in _heads(connection, keys, in_line_only=True).values()]
    tables.jobs(using).filter(id__in=heads, turn="waiting").update(turn="asking")
    wakeups.send(connection, wakeups.PROMOTE)


def _review(connection: BaseDatabaseWrapper) -> int:
    statements = _statements(sql.dialect(connection))
    marked = sql.run(connection, statements["marked"], {})
    if not marked:
        return 0
    keys = {key for _, key, _ in marked}
    ended = {pk for pk, _, turn in marked if turn == "held"}
    holders = sql.run(connection, statements["holders"], {"keys": sql.array(connection, [*keys])})
    others = {pk: key for pk, key in holders if pk not in ended}
    free = keys - set(others.values())

    # A line may be left to wait only behind a holder that is unfinished and not being deleted.
    settled = {others[pk] for pk in _lock(connection, statements["share"], others)}
    # If the head of a line is locked, the whole key is passed over, never only that job.
    heads = _heads(connection, free, in_line_only=False)
    taking = _lock(connection, statements["heads"], [pk for pk, _ in heads.values()])
    settled |= {key for key in free if key not in heads or heads[key][0] in taking}

    cleared = {pk: turn for pk, key, turn in marked if key in settled}
    if rest := [pk for pk in cleared if pk not in taking]:
        sql.run(connection, statements["clear"], {"ids": sql.array(connection, rest)})
    if taking:
        sql.run(connection, statements["take"], {"ids": sql.array(connection, [*taking])})
        wakeups.send(connection, *{method for pk, method in heads.values() if pk in taking})
    return len(cleared)


def _heads(
    connection: BaseDatabaseWrapper, keys: Collection[str], in_line_only: bool
) -> dict[str, tuple[int, str]]:
    """The id and method of the first job in each key's line."""
    if not keys:
        return {}
    statement = _statements(sql.dialect(connection))["first"]
    params = {"keys": sql.array(connection, [*keys]), "in_line_only": in_line_only}
    return {key: (pk, method) for key, pk, method in sql.run(connection, statement, params)}


def _lock(connection: BaseDatabaseWrapper, statement: str, ids: Collection[int]) -> set[int]:
    rows = sql.run(connection, statement, {"ids": sql.array(connection, [*ids])}) if ids else []
    return {pk for (pk,) in rows}


@cache
def _statements(dialect: sql.Dialect) -> dict[str, str]:
    """Hand-written, since a review stands between the end of one job and the start of the next."""
    job, now = tables.JOB, dialect.now
    ids = f"id {dialect.one_of('SELECT value FROM ' + dialect.each('ids', 'bigint'))}"
    keys = dialect.each("keys", "text")
    lock = dialect.key_share and "FOR NO KEY UPDATE SKIP LOCKED"
    share = dialect.key_share and f"{dialect.key_share} SKIP LOCKED"
    # A due job counts even before it has been promoted, or a younger one could overtake it.
    in_line = f"""(status || '' = 'blocked' AND turn IS NOT NULL)
        OR (status || '' = 'scheduled' AND run_at <= {now})"""
    first = f"""SELECT (
        SELECT id FROM {job} WHERE serial_key = value AND finished_at IS NULL AND ({in_line})
            AND (turn IS NOT NULL OR NOT %(in_line_only)s)
        ORDER BY finished_at, run_at, id LIMIT 1) FROM {keys}"""
    holder = f"SELECT (SELECT id FROM {job} WHERE serial_key = value AND turn = 'held') FROM {keys}"
    take = ", ".join(f"{name} = '{value}'" for name, value in transitions.take_turn().items())
    return {
        "marked": f"""SELECT id, serial_key, turn FROM {job}
            WHERE ({tables.TO_REVIEW}) AND turn || '' IN ('asking', 'held')
            LIMIT {sql.BATCH} {lock}""",
        "holders": f"SELECT id, serial_key FROM {job} WHERE id {dialect.one_of(holder)}",
        "first": f"SELECT serial_key, id, method FROM {job} WHERE id {dialect.one_of(first)}",
        "share": f"""SELECT id FROM {job}
            WHERE {ids} AND turn || '' = 'held' AND finished_at IS NULL {share}""",
        "heads": f"SELECT id FROM {job} WHERE {ids} AND ({in_line}) {lock}",
        "clear": f"""UPDATE {job} SET turn = CASE WHEN finished_at IS NULL THEN 'waiting' END
            WHERE {ids} RETURNING id""",
        "take": f"UPDATE {job} SET {take} WHERE {ids} RETURNING id",
    }
