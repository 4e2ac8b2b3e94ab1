"""Serial keys: one job of a key holds the turn, and the other due ones wait in line, blocked.

The promoter reviews a key after a job has joined its line, and after its holder has ended. Both
events leave a mark on the job's own row: the turn `asking`, or the turn `held` on an ended job.

The invariant is that a line with a `waiting` job also has a holder or a job that is `asking`. So a
review clears a key's last mark only once it has given the turn out, or has made sure that the
holder stays. Whoever takes a marked job or a holder out of a line passes a mark to another job in
it.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from task_coordinator.db import database
from task_coordinator.store import querysets, transitions
from task_coordinator.values.statuses import Status, Turn

MARKS = (Turn.ASKING, Turn.HELD)

_IS_IN_LINE = f"status || '' = '{Status.BLOCKED}' AND turn IS NOT NULL"
_IS_SCHEDULED = f"status || '' = '{Status.SCHEDULED}'"
# A due job counts even before it has been promoted, or a younger one could overtake it.
_MAY_TAKE_TURN = f"({_IS_IN_LINE} OR {_IS_SCHEDULED} AND run_at <= statement_timestamp())"
_OF_KEY = "task_coordinator_job WHERE serial_key = value AND finished_at IS NULL"
_FIRST = "ORDER BY finished_at, run_at, id LIMIT 1"

_HOLDERS = f"""SELECT id, serial_key FROM task_coordinator_job WHERE id = ANY(ARRAY(
    SELECT (SELECT id FROM task_coordinator_job WHERE serial_key = value AND turn = '{Turn.HELD}')
    FROM unnest(:given::text[]) AS given(value)))"""
# The lock keeps a holder from being deleted, and lets it be claimed and recorded.
_KEEP_HOLDERS = f"""SELECT id FROM task_coordinator_job
    WHERE id = ANY(:given::bigint[]) AND turn || '' = '{Turn.HELD}' AND finished_at IS NULL
    FOR KEY SHARE SKIP LOCKED"""
# The search ends at a job that is not due, however many lie behind it.
_HEADS = f"""SELECT id, serial_key FROM task_coordinator_job WHERE id = ANY(ARRAY(
        SELECT (SELECT id FROM {_OF_KEY} AND ({_IS_IN_LINE} OR {_IS_SCHEDULED}) {_FIRST})
        FROM unnest(:given::text[]) AS given(value)))
    AND {_MAY_TAKE_TURN}"""
_LOCK_HEADS = f"""SELECT id FROM task_coordinator_job
    WHERE id = ANY(:given::bigint[]) AND {_MAY_TAKE_TURN} FOR NO KEY UPDATE SKIP LOCKED"""
# Any job in the line can take the mark. If all are locked, wait for one: it may be rolled back.
_LOCK_ONE_IN_LINE = f"""SELECT COALESCE(
        (SELECT id FROM {_OF_KEY} AND {_IS_IN_LINE} {_FIRST} FOR NO KEY UPDATE SKIP LOCKED),
        (SELECT id FROM {_OF_KEY} AND turn = '{Turn.WAITING}' {_FIRST} FOR NO KEY UPDATE))
    FROM unnest(:given::text[]) AS given(value)"""


def review(using: str, marked: Mapping[int, str], ended: Collection[int]) -> int:
    """Passes on the free turns of marked, locked jobs' keys. Counts the marks that it cleared."""
    keys = set(marked.values())
    holders = {pk: key for pk, key in _run(using, _HOLDERS, keys) if pk not in marked}
    free = keys - set(holders.values())

    settled = {holders[pk] for (pk,) in _run(using, _KEEP_HOLDERS, holders)}
    # If the head of a line is locked, the whole key is passed over, never only that job.
    heads = dict(_run(using, _HEADS, free))
    taking = {pk for (pk,) in _run(using, _LOCK_HEADS, heads)}
    settled |= free - {key for pk, key in heads.items() if pk not in taking}

    # Keep one mark for each key that is not settled. More would crowd other keys out of the batch.
    kept = {key: pk for pk, key in marked.items() if key not in settled}
    cleared = marked.keys() - kept.values() - taking
    done = transitions.LEAVE_LINE.apply(using, cleared & set(ended))
    done += transitions.WAIT_IN_LINE.apply(using, cleared - set(ended))
    return len(done) + len(transitions.TAKE_TURN.apply(using, taking))


def give_up(using: str, ids: Sequence[int]) -> None:
    """Takes jobs out of their lines. The caller has locked them FOR UPDATE."""
    in_line = querysets.jobs(using).filter(id__in=ids, turn__isnull=False)
    if places := set(in_line.values_list("serial_key", "turn")):
        transitions.LEAVE_LINE.apply(using, ids)
        keys = sorted({key for key, turn in places if key and turn in MARKS})
        transitions.ASK.apply(using, [pk for (pk,) in _run(using, _LOCK_ONE_IN_LINE, keys) if pk])


def _run(using: str, statement: str, given: Collection[int] | Collection[str]) -> list[Any]:
    return database(using).run(statement, given=[*given]) if given else []
