"""Records outcomes of every kind, for claims that may be lost, locked or recorded already.

One transaction locks the jobs, and sorts the claims by what it finds:

- The row has another token: the claim is lost, and its outcome is dropped.
- Another transaction holds the row: the caller tries again later.
- The row has the token, and is no longer running: an earlier try committed, and its reply was lost.
- Otherwise the outcome's transition is made, with the attempt's history and any follow-up job.

If the database refuses that transaction, the claims are recorded one by one, so that the one which
it objects to holds up no other.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db import DataError, Error, NotSupportedError

from task_coordinator import signals
from task_coordinator.db import database, errors
from task_coordinator.models import Attempt, Job
from task_coordinator.store import instances, querysets, transitions, wakeups
from task_coordinator.store.announcements import announce
from task_coordinator.store.attempts import overruns, successes
from task_coordinator.store.attempts.claims import (
    PLAIN_SUCCESS,
    Claim,
    Kind,
    Outcome,
    topics_freed_by,
)
from task_coordinator.store.jobs.new_jobs import NewJobs
from task_coordinator.store.rows import Rows
from task_coordinator.store.transitions import Transition
from task_coordinator.store.waiting.cancelling import ON_REQUEST
from task_coordinator.values import instants, payloads
from task_coordinator.values.statuses import FINAL, Status

_LOCK = f"""SELECT id, claim, status, cancel_requested, {transitions.IS_AWAITED},
        COALESCE(started_at, statement_timestamp()), statement_timestamp()
    FROM task_coordinator_job WHERE id = ANY(:ids::bigint[]) FOR NO KEY UPDATE SKIP LOCKED"""


class _Row(NamedTuple):
    id: int
    claim: int | None
    status: str
    cancel_requested: bool
    is_awaited: bool
    started_at: datetime
    now: datetime


@dataclass
class Recording:
    saved: list[Claim] = field(default_factory=list)
    locked: list[Claim] = field(default_factory=list)
    lost: list[Claim] = field(default_factory=list)
    refused: list[tuple[Claim, Error]] = field(default_factory=list)
    #: Whether a serial key or another job waits for one of the jobs.
    is_awaited: bool = False


def record(using: str, claims: Sequence[Claim], revoke: bool = False) -> Recording:
    """Safe to repeat. `revoke` is for an outcome that is recorded in the claimant's stead."""
    done = Recording()
    if _try(using, claims, revoke, done) is None:
        return done
    for claim in claims:
        refusal = _try(using, [claim], revoke, done)
        if isinstance(refusal, DataError | NotSupportedError):
            claim.outcome = _in_ascii(claim.outcome, refusal)
            refusal = _try(using, [claim], revoke, done)
        if refusal:
            done.refused.append((claim, refusal))
    return done


def _try(using: str, claims: Sequence[Claim], revoke: bool, done: Recording) -> Error | None:
    """Adds to `done`, or else returns the database's refusal."""
    try:
        with database(using).transaction(savepoint=True):
            recorded = _record(using, claims, revoke)
    except Error as error:
        if errors.kind(error) is not errors.ErrorKind.REFUSAL:
            raise
        return error
    _announce(using, recorded.saved)
    done.saved += recorded.saved
    done.locked += recorded.locked
    done.lost += recorded.lost
    done.is_awaited |= recorded.is_awaited
    return None


def _in_ascii(outcome: Outcome, refusal: Exception) -> Outcome:
    """The outcome without its data, for a database whose encoding cannot hold that."""
    error, cause = outcome.error, errors.summary(refusal)
    if outcome.params is not None:
        outcome, error = Outcome(Kind.FAILED), f"Snooze's params could not be stored: {cause}"
    elif outcome.result is not None:
        error = f"{error} The result was not stored: {cause}".lstrip()
    return replace(outcome, result=None, error=error.encode("ascii", "backslashreplace").decode())


def _record(using: str, claims: Sequence[Claim], revoke: bool) -> Recording:
    ids = {claim.id for claim in claims}
    rows = {row[0]: _Row(*row) for row in database(using).run(_LOCK, ids=ids)}
    skipped = querysets.jobs(using).filter(id__in=ids - rows.keys())
    locked = set(skipped.values_list("id", "claim")) if len(rows) < len(ids) else set()

    done = Recording(is_awaited=any(row.is_awaited for row in rows.values()))
    succeeded: list[Claim] = []
    others: list[Claim] = []
    for claim in claims:
        row = rows.get(claim.id)
        if row is None or row.claim != claim.token:
            (done.locked if (claim.id, claim.token) in locked else done.lost).append(claim)
        elif row.status != Status.RUNNING:
            (done.lost if revoke else done.saved).append(claim)
            if row.status == Status.SUCCEEDED and claim.outcome.kind != Kind.SUCCEEDED:
                claim.outcome = PLAIN_SUCCESS  # An atomic handler never heard of its commit.
        else:
            done.saved.append(claim)
            (succeeded if claim.outcome.kind == Kind.SUCCEEDED else others).append(claim)

    successes.record(using, succeeded)
    if others:
        _record_others(using, others, rows, revoke)
    if revoke:  # A worker sends these for its own jobs, unless it takes the place itself.
        wakeups.send(using, *topics_freed_by(done.saved))
    return done


def _record_others(using: str, claims: list[Claim], rows: Mapping[int, _Row], revoke: bool) -> None:
    now = instants.from_database(rows[claims[0].id].now)
    jobs = {claim.id: claim.job for claim in claims}
    by_transition = defaultdict(list)
    for claim in claims:
        transition, values = _transition(claim, rows[claim.id], now)
        instances.update(claim.job, values)
        fence = {"id": claim.id, "token": claim.token, "claim": None if revoke else claim.token}
        by_transition[transition].append({"params": None, **values, **fence})
    for transition, each in by_transition.items():
        for moved in transition.apply_each(using, each):
            instances.update(jobs[moved.id], {"status": moved.status, "attempt": moved.attempt})
    # A job that would now wait again is cancelled, if that was asked for while it ran.
    unwanted = [pk for pk in jobs if rows[pk].cancel_requested]
    for moved in transitions.CANCEL.apply(using, unwanted, reason=ON_REQUEST):
        ended = {"status": moved.status, "error": ON_REQUEST, "finished_at": now}
        instances.update(jobs[moved.id], ended)

    _add_history(using, [claim for claim in claims if claim.outcome.kind in FINAL], now)
    overruns.remember(using, [claim for claim in claims if claim.outcome.abandoned], now)
    _add_follow_ups(using, claims, now)


def _transition(claim: Claim, row: _Row, now: datetime) -> tuple[Transition, dict[str, Any]]:
    """The transition for an outcome other than success, and the columns that it writes."""
    outcome = claim.outcome
    if outcome.kind == Kind.UNSTARTED:
        return transitions.HAND_BACK, {"started_at": None}
    due_again = {"run_at": now + (outcome.delay or timedelta(0)), "expires_at": None}
    if outcome.kind == Kind.SNOOZED:
        new_params = {} if outcome.params is None else {"params": outcome.params}
        return transitions.SNOOZE, due_again | new_params
    waited = timedelta(seconds=claim.seconds_until_start)
    started_at = instants.from_database(row.started_at) + waited
    values = {"result": outcome.result, "error": outcome.error, "started_at": started_at}
    if outcome.delay is not None:
        return transitions.BACK_OFF, values | due_again
    values |= {"status": str(outcome.kind), "finished_at": now}
    if row.cancel_requested and outcome.kind == Kind.TIMED_OUT:
        values |= {"status": Status.CANCELLED.value, "error": ON_REQUEST}
    return transitions.END, values


def _add_history(using: str, claims: list[Claim], now: datetime) -> None:
    if claims:
        Rows(
            len(claims),
            job_id=[claim.id for claim in claims],
            number=[claim.attempt for claim in claims],
            status=[str(claim.outcome.kind) for claim in claims],
            error=[claim.outcome.error for claim in claims],
            exception=[_class_path(claim.outcome) for claim in claims],
            started_at=[instants.aware(claim.job.started_at or now) for claim in claims],
            finished_at=now,
        ).insert(using, Attempt)


def _class_path(outcome: Outcome) -> str:
    if outcome.kind != Kind.FAILED:
        return ""
    raised = Exception if outcome.exception is None else type(outcome.exception)
    return payloads.storable(f"{raised.__module__}.{raised.__qualname__}")[:500]


def _add_follow_ups(using: str, claims: list[Claim], now: datetime) -> None:
    methods = {c.id: h.method for c in claims if (h := c.handler.follow_up(c.job.status))}
    if not methods:
        return
    # Read the rows, as a handler may have changed its job's params in memory.
    originals = querysets.jobs(using).only("params", "priority").in_bulk(methods)
    new = NewJobs(
        [*methods.values()],
        [_follow_up_params(originals[pk]) for pk in methods],
        [originals[pk].priority for pk in methods],
        original_id=[*methods],
    )
    new.rows(now).insert(using, Job)
    wakeups.send(using, *set(methods.values()))


def _follow_up_params(original: Job) -> payloads.Encoded:
    params = original.params if isinstance(original.params, dict) else {}
    merged = {**params, "originalJobId": original.id}
    return payloads.Encoded(json.dumps(merged, cls=payloads.PayloadEncoder))


def _announce(using: str, claims: list[Claim]) -> None:
    successes.announce_all(using, [c for c in claims if c.outcome.kind == Kind.SUCCEEDED])
    for claim in (c for c in claims if c.outcome.kind != Kind.SUCCEEDED):
        job = claim.job
        job._exception = claim.outcome.exception
        if claim.outcome.kind == Kind.TIMED_OUT and job.status != Status.CANCELLED:
            announce(using, signals.job_timed_out, job)
        if job.status in FINAL:
            announce(using, signals.job_finished, job)
