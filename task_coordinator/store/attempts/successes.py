"""Records successes: the outcome that has to be quick."""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import timedelta
from operator import attrgetter
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from task_coordinator import signals
from task_coordinator.db import clock, sessions, sql
from task_coordinator.store import tables, transitions
from task_coordinator.store.announcements import announce
from task_coordinator.store.attempts.claims import NOTHING, SUCCEEDED, Claim, Recorded
from task_coordinator.store.waiting import due

#: A larger result goes in a statement of its own, so that no batch can outgrow jsonb.
_LARGEST_SHARED = 2**16


def _update(dialect: sql.Dialect, match: str, **value: str) -> str:
    started_at, finished_at = (dialect.later("started_at", value[at]) for at in ("start", "end"))
    # The fence: only the attempt that holds the claim can end it. The concatenation keeps the
    # planner from the index on status, which stale statistics make look cheap.
    return f"""UPDATE {tables.JOB}
        SET {transitions.succeed_sql(value["result"], value["note"], started_at, finished_at)}
        WHERE {match} AND claim = {value["token"]} AND status || '' = 'running'
        RETURNING awaited OR turn IS NOT NULL AS is_awaited"""


# A row finds its values by binary search in the sorted ids: a join could be planned badly.
_PLACE = "[width_bucket(id, %(ids)s::bigint[])]"
_ALL = _update(
    sql.POSTGRESQL,
    "id = ANY(%(ids)s::bigint[])",
    token=f"(%(tokens)s::bigint[]){_PLACE}",
    start=f"(%(starts)s::bigint[]){_PLACE}",
    end=f"(%(ends)s::bigint[]){_PLACE}",
    result="CASE WHEN %(results)s::jsonb IS NOT NULL THEN %(results)s::jsonb -> id::text END",
    note="""COALESCE(
        CASE WHEN %(notes)s::jsonb IS NOT NULL THEN %(notes)s::jsonb ->> id::text END, '')""",
)
CTES = f"""succeeded AS ({_ALL}), recorded AS (
    SELECT count(*) AS total, COALESCE(bool_or(is_awaited), false) AS is_awaited FROM succeeded)"""
_RECORD = f"WITH {CTES} SELECT * FROM recorded"
# A process that froze before the commit would keep the row from recovery for good. And a plan
# that is kept must use the index, however small the table is now.
_BEFORE_COMMIT = """SELECT set_config('idle_in_transaction_session_timeout', %(limit)s, true),
    set_config('plan_cache_mode', 'force_generic_plan', true),
    set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true)"""
_RECORD_ONE = _update(
    sql.SQLITE,
    "id = %(id)s",
    **{name: f"%({name})s" for name in ("token", "start", "end", "result", "note")},
)


def can_share_a_round(claim: Claim) -> bool:
    outcome = claim.outcome
    return outcome is SUCCEEDED or (
        outcome.kind == "succeeded" and len(outcome.result or "") <= _LARGEST_SHARED
    )


def record(
    connection: BaseDatabaseWrapper, claims: Sequence[Claim], prepare: bool = False
) -> Recorded:
    """Passes over lost claims. It waits for a row that another transaction has locked."""
    if not claims:
        return NOTHING
    if connection.vendor == "postgresql":
        return Recorded(*sql.run(connection, _RECORD, params(connection, claims), prepare)[0])
    rows = []
    with sql.writing(connection.alias):
        for claim, start, end in zip(claims, *_microseconds(claims), strict=True):
            outcome = claim.outcome
            values = {"id": claim.id, "token": claim.token, "start": start, "end": end}
            values |= {"result": outcome.result and str(outcome.result), "note": outcome.error}  # type: ignore[dict-item]
            rows += sql.run(connection, _RECORD_ONE, values)
    return Recorded(len(rows), any(is_awaited for (is_awaited,) in rows))


def record_in_handler(connection: BaseDatabaseWrapper, claim: Claim) -> Recorded:
    """The last write of an atomic handler's transaction."""
    # Under run_jobs the transaction is a test's, whose settings are not ours to change.
    is_ours = connection.vendor == "postgresql" and not connection.savepoint_ids
    if is_ours:
        sql.run(connection, _BEFORE_COMMIT, {"limit": sessions.idle_limit()}, prepare=True)
    recorded = record(connection, [claim], prepare=is_ours)
    if recorded.total and claim.job.progress:
        tables.jobs(connection.alias).filter(id=claim.id).update(progress=claim.job.progress)
    return recorded


def params(connection: BaseDatabaseWrapper, claims: Sequence[Claim]) -> dict[str, Any]:
    claims = sorted(claims, key=attrgetter("id"))
    starts, ends = _microseconds(claims)
    detailed = [(claim.id, claim.outcome) for claim in claims if claim.outcome is not SUCCEEDED]
    results = ",".join([f'"{pk}":{outcome.result}' for pk, outcome in detailed if outcome.result])
    notes = {pk: outcome.error for pk, outcome in detailed if outcome.error}
    return {
        "ids": sql.array(connection, [claim.id for claim in claims]),
        "tokens": sql.array(connection, [claim.token for claim in claims]),
        "starts": sql.array(connection, starts),
        "ends": sql.array(connection, ends),
        "results": f"{{{results}}}" if results else None,
        "notes": json.dumps(notes) if notes else None,
    }


def show(claim: Claim) -> tables.Job:
    """The claim's job, made to agree with its recorded success."""
    job, outcome = claim.job, claim.outcome
    ran_for = timedelta(seconds=claim.ended - claim.claimed)
    finished_at = job.started_at and clock.aware(job.started_at) + ran_for
    changes = {"result": outcome.result, "error": outcome.error, "finished_at": finished_at}
    due.show(job, {"status": outcome.kind, **changes})
    return job


def announce_all(using: str, claims: Sequence[Claim]) -> None:
    for claim in claims if signals.job_finished.receivers else ():
        announce(using, signals.job_finished, show(claim))


def _microseconds(claims: Sequence[Claim]) -> tuple[list[int], list[int]]:
    """From the claim to the start and to the end. A job claimed ahead starts late."""
    starts = [int((c.started - c.claimed) * 1e6) if c.may_retry else 0 for c in claims]
    return starts, [int((c.ended - c.claimed) * 1e6) for c in claims]
