"""Records outcomes of every kind, for claims that may be lost, locked or recorded already."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cache
from typing import Any, NamedTuple

from django.db import DataError, Error, NotSupportedError
from django.db.backends.base.base import BaseDatabaseWrapper

from task_coordinator import signals
from task_coordinator.db import clock, errors, sql
from task_coordinator.store import tables, transitions, wakeups
from task_coordinator.store.announcements import announce
from task_coordinator.store.attempts import overruns, successes
from task_coordinator.store.attempts.claims import SUCCEEDED, Claim, Outcome
from task_coordinator.store.jobs.rows import Rows
from task_coordinator.store.waiting import due
from task_coordinator.values import payloads
from task_coordinator.values.statuses import FINAL

CANCELLED = "Cancelled on request."


class _Row(NamedTuple):
    """What an outcome needs to know of its job's row, once that is locked."""

    id: int
    claim: int | None
    status: str
    attempt: int
    cancel_requested: bool
    is_awaited: bool
    started_at: datetime
    now: datetime


@dataclass
class Recording:
    saved: list[Claim] = field(default_factory=list)
    #: Another transaction holds the row. The caller keeps these for its next round.
    locked: list[Claim] = field(default_factory=list)
    lost: list[Claim] = field(default_factory=list)
    refused: list[tuple[Claim, Error]] = field(default_factory=list)
    is_awaited: bool = False


def record(using: str, claims: Sequence[Claim], revoke: bool = False) -> Recording:
    """Safe to repeat. `revoke` is for an outcome that is recorded in the claimant's stead."""
    done = Recording()
    if _try(using, claims, revoke, done) is None:
        return done
    # Record them one by one, so that an outcome which the database refuses holds up no other.
    for claim in claims:
        refusal = _try(using, [claim], revoke, done)
        if isinstance(refusal, DataError | NotSupportedError):
            # As for text that the database's encoding lacks.
            claim.outcome = _plain(claim.outcome, refusal)
            refusal = _try(using, [claim], revoke, done)
        if refusal:
            done.refused.append((claim, refusal))
    return done


def _try(using: str, claims: Sequence[Claim], revoke: bool, done: Recording) -> Error | None:
    """Adds to `done`, or else returns the database's refusal."""
    try:
        recorded = _record(using, claims, revoke)
    except Error as error:
        if errors.kind(error) is not errors.Kind.REFUSAL:
            raise
        return error
    done.saved += recorded.saved
    done.locked += recorded.locked
    done.lost += recorded.lost
    done.is_awaited |= recorded.is_awaited
    return None


def _plain(outcome: Outcome, refusal: Exception) -> Outcome:
    error, cause = outcome.error, errors.summary(refusal)
    if outcome.params is not None:
        outcome, error = Outcome("failed"), f"Snooze's params could not be stored: {cause}"
    elif outcome.result is not None:
        error = f"{error} The result was not stored: {cause}".lstrip()
    return replace(outcome, result=None, error=error.encode("ascii", "backslashreplace").decode())


def _record(using: str, claims: Sequence[Claim], revoke: bool) -> Recording:
    done = Recording()
    with sql.writing(using, savepoint=True) as connection:
        ids = {claim.id for claim in claims}
        rows = _lock(connection, [*ids])
        locked: set[tuple[int, int | None]] = set()
        if skipped := ids - rows.keys():
            locked.update(tables.jobs(using).filter(id__in=skipped).values_list("id", "claim"))
        succeeded: list[Claim] = []
        others: list[Claim] = []
        for claim in claims:
            row = rows.get(claim.id)
            if row is None or row.claim != claim.token:
                (done.locked if (claim.id, claim.token) in locked else done.lost).append(claim)
            elif row.status != "running":
                # A finished row keeps its token, so its claimant can tell that a reply was lost.
                (done.lost if revoke else done.saved).append(claim)
                if row.status == "succeeded" and claim.outcome.kind != "succeeded":
                    claim.outcome = SUCCEEDED  # An atomic handler never heard of its commit.
            else:
                done.saved.append(claim)
                (succeeded if claim.outcome.kind == "succeeded" else others).append(claim)
            done.is_awaited |= row is not None and row.is_awaited

        successes.record(connection, list(filter(successes.can_share_a_round, succeeded)))
        for claim in succeeded:
            if not successes.can_share_a_round(claim):
                successes.record(connection, [claim])
        if others:
            wakeups.send(connection, *_record_others(using, others, rows, revoke))
        if revoke:  # A worker sends these for its own jobs, unless it takes the place itself.
            wakeups.send(connection, *{topic for claim in done.saved for topic in claim.frees})
    _announce(using, done.saved)
    return done


def save_progress(using: str, progress: Mapping[tuple[int, int], dict[str, Any]]) -> None:
    """Passes over locked rows: progress is not worth a wait."""
    with sql.writing(using):
        jobs = due.having(using, [pk for pk, _ in progress], ["running"])
        held = set(due.lock_skipping(jobs).values_list("id", "claim"))
        changes = {key[0]: {"progress": report} for key, report in progress.items() if key in held}
        sql.update_each(using, tables.Job, changes)


def _lock(connection: BaseDatabaseWrapper, ids: Sequence[int]) -> dict[int, _Row]:
    params = {"ids": sql.array(connection, ids)}
    return {
        pk: _Row(
            pk,
            token,
            status,
            attempt,
            bool(cancel),
            bool(awaited),
            *map(clock.from_database, times),
        )
        for pk, token, status, attempt, cancel, awaited, *times in sql.run(
            connection, _lock_sql(sql.dialect(connection)), params
        )
    }


@cache
def _lock_sql(dialect: sql.Dialect) -> str:
    """Hand-written, since the ORM would take longer than the rest of recording a failure."""
    return f"""SELECT id, claim, status, attempt, cancel_requested, awaited OR turn IS NOT NULL,
            COALESCE(started_at, {dialect.now}), {dialect.now}
        FROM {tables.JOB} WHERE id {dialect.among("ids")} {dialect.skip_locked}"""


def _record_others(
    using: str, claims: list[Claim], rows: Mapping[int, _Row], revoke: bool
) -> set[str]:
    """Returns the topics to wake."""
    now = rows[claims[0].id].now
    changes, history, topics = {}, [], set()
    for claim in claims:
        row, outcome = rows[claim.id], claim.outcome
        changed = changes[claim.id] = _changes(claim, row, now)
        if revoke:
            changed["claim"] = None
        due.show(claim.job, changed)
        if changed["status"] == "ready":
            topics.add(claim.handler.method)
        elif changed["status"] == "scheduled" or row.is_awaited:
            topics.add(wakeups.PROMOTE)
        if outcome.kind in FINAL:
            raised = _class_path(outcome.exception) if outcome.kind == "failed" else ""
            history.append(
                (claim.id, row.attempt, outcome.kind, outcome.error, raised, changed["started_at"])
            )
    sql.update_each(using, tables.Job, changes)
    if history:
        names = ("job_id", "number", "status", "error", "exception", "started_at")
        columns = dict(zip(names, map(list, zip(*history, strict=True)), strict=True))
        Rows(len(history), finished_at=now, **columns).insert(using, tables.Attempt)
    overruns.leave(using, [claim for claim in claims if claim.outcome.abandoned], now)
    return topics | _add_follow_ups(using, claims, now)


def _class_path(exception: BaseException | None) -> str:
    kind = Exception if exception is None else type(exception)
    return payloads.storable(f"{kind.__module__}.{kind.__qualname__}")[:500]


def _changes(claim: Claim, row: _Row, now: datetime) -> transitions.Changes:
    outcome = claim.outcome
    if outcome.kind == "unstarted":
        changes = transitions.hand_back(row.attempt)
    elif outcome.kind == "snoozed":
        changes = transitions.snooze(now, outcome.delay or timedelta(0), row.attempt)
        if outcome.params is not None:
            changes["params"] = outcome.params
    else:
        if outcome.delay is None:
            changes = transitions.end(outcome.kind, now)
        else:
            changes = transitions.back_off(now, outcome.delay)
        waited = timedelta(seconds=claim.started - claim.claimed if claim.may_retry else 0)
        started_at = row.started_at + waited
        changes |= {"result": outcome.result, "error": outcome.error, "started_at": started_at}
    if row.cancel_requested and changes["status"] not in ("failed", "cancelled"):
        changes |= transitions.cancel(now, CANCELLED)
    return changes


def _add_follow_ups(using: str, claims: list[Claim], now: datetime) -> set[str]:
    handlers = {c.id: handler for c in claims if (handler := c.handler.follow_up(c.job.status))}
    if not handlers:
        return set()
    # From the rows, as a handler may have changed its job's params in memory.
    originals = tables.jobs(using).only("params", "priority").in_bulk(handlers)
    params = [_follow_up_params(pk, originals[pk].params) for pk in handlers]
    methods = [handler.method for handler in handlers.values()]
    Rows(
        len(handlers),
        method=methods,
        params=params,
        priority=[originals[pk].priority for pk in handlers],
        original_id=[*handlers],
        created_at=now,
        run_at=now,
        status=transitions.add(now, None, False, now),
    ).insert(using, tables.Job)
    return set(methods)


def _follow_up_params(pk: int, params: object) -> payloads.Encoded:
    merged = {**(params if isinstance(params, dict) else {}), "originalJobId": pk}
    return payloads.Encoded(json.dumps(merged, cls=payloads.PayloadEncoder))


def _announce(using: str, claims: list[Claim]) -> None:
    successes.announce_all(using, [claim for claim in claims if claim.outcome.kind == "succeeded"])
    for claim in claims:
        status, claim.job._exception = claim.job.status, claim.outcome.exception
        if claim.outcome.kind == "timed-out" and status != "cancelled":
            announce(using, signals.job_timed_out, claim.job)
        if claim.outcome.kind != "succeeded" and status in FINAL:
            announce(using, signals.job_finished, claim.job)
