"""Records successes, the outcome that has to be quick, in one statement and with no wake-up.

The `Updated` that comes back counts the jobs, and tells whether anything waits for one of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from task_coordinator import signals
from task_coordinator.db import database
from task_coordinator.db.base import Params, Updated
from task_coordinator.store import instances, transitions
from task_coordinator.store.announcements import announce
from task_coordinator.store.attempts import progress
from task_coordinator.store.attempts.claims import Claim
from task_coordinator.values import instants
from task_coordinator.values.statuses import Status

NONE = Updated(0, False)
_SUCCEED = transitions.SUCCEED.returning_is_awaited
_REPORT_PROGRESS = transitions.REPORT_PROGRESS.returning_is_awaited


def record(using: str, claims: Sequence[Claim]) -> Updated:
    """Passes over lost claims. It waits for a row that another transaction has locked."""
    return Updated.of(database(using).update_each(_SUCCEED, _rows(claims))) if claims else NONE


def record_and_run(
    using: str, claims: Sequence[Claim], statement: str, params: Params
) -> tuple[Updated, list[Any]]:
    if not claims:
        return NONE, database(using).run(statement, **params)
    return database(using).update_each_and_run(_SUCCEED, _rows(claims), statement, params)


def record_in_handler(using: str, claim: Claim) -> Updated:
    """The last write of an atomic handler's transaction."""
    updates = {}
    if report := claim.job.progress:
        updates[_REPORT_PROGRESS] = progress.row(claim.id, claim.token, report)
    [updates[_SUCCEED]] = _rows([claim])
    return Updated.of(database(using).update_before_commit(updates))


def announce_all(using: str, claims: Sequence[Claim]) -> None:
    for claim in claims if signals.job_finished.receivers else ():
        job, outcome = claim.job, claim.outcome
        ran_for = timedelta(seconds=claim.ended - claim.claimed)
        finished_at = job.started_at and instants.aware(job.started_at) + ran_for
        values = {"result": outcome.result, "error": outcome.error, "finished_at": finished_at}
        instances.update(job, {"status": Status.SUCCEEDED.value, **values})
        announce(using, signals.job_finished, job)


def _rows(claims: Sequence[Claim]) -> list[Params]:
    return [
        {
            "id": claim.id,
            "token": claim.token,
            "start": int(claim.seconds_until_start * 1e6),
            "end": int((claim.ended - claim.claimed) * 1e6),
            "result": claim.outcome.result,
            "error": claim.outcome.error or None,
        }
        for claim in claims
    ]
