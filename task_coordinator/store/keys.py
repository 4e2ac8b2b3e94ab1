"""Idempotency and dedupe keys. Unique indexes hold them; a job that one refuses finds its twin."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from django.db import connections
from django.db.models import QuerySet

from task_coordinator.store import batching, clock, sql, tables, waiting, wakeups
from task_coordinator.store.rows import Rows

_ROUNDS = 100


def add(using: str, rows: Rows) -> tuple[list[tables.Job], list[int]]:
    """The job that stands for each row, and the ids of those that are new."""
    jobs = rows.as_jobs(using)
    # Callers that take their keys in one order cannot deadlock.
    pending = order = sorted(
        range(rows.count), key=lambda n: (jobs[n].idempotency_key or "", jobs[n].dedupe_key or "")
    )
    added: set[int] = set()
    # A twin can be claimed or pruned between the refusal and the search for it.
    for _ in range(_ROUNDS):
        added |= rows.take(pending).insert_new(using, tables.Job)
        refused = [n for n in pending if jobs[n].id not in added]
        pending = [n for batch in batching.split(refused) for n in _find_twins(using, jobs, batch)]
        if not pending:
            break
    else:
        # It is not a key that refuses them. The database will say what does.
        rows.take(pending).insert(using, tables.Job)
        added.update(jobs[n].id for n in pending)
    # Rows that share a key share a job, as the last of them left it.
    latest = {jobs[n].id: jobs[n] for n in order}
    return [latest[job.id] for job in jobs], sorted(added)


def existing(using: str, method: str, keys: list[str | None]) -> list[tables.Job]:
    """The job with each idempotency key, or nothing unless every key has one."""
    stored = tables.jobs(using).filter(method=method)
    twins: dict[str | None, tables.Job] = {}
    for batch in batching.split(keys):
        twins |= _by_key(stored, "idempotency_key", [*batch])
    return [twins[key] for key in keys] if twins.keys() >= set(keys) else []


def _find_twins(using: str, jobs: list[tables.Job], indexes: Sequence[int]) -> list[int]:
    """Replaces jobs by their twins, and returns the indexes of those that have none."""
    stored = tables.jobs(using).filter(method=jobs[0].method)
    twins = _by_key(stored, "idempotency_key", [jobs[n].idempotency_key for n in indexes])
    unmatched = []
    for n in indexes:
        if twin := twins.get(jobs[n].idempotency_key):
            jobs[n] = twin
        else:
            unmatched.append(n)

    locked = stored.select_for_update(no_key=True)
    twins = _by_key(locked, "dedupe_key", [jobs[n].dedupe_key for n in unmatched])
    if any(twin.expires_at for twin in twins.values()):
        # New params must not go down with a job that can no longer start.
        now = clock.now(using)
        late = [key for key, twin in twins.items() if _has_expired(twin, now)]
        waiting.cancel(using, [twins.pop(key).id for key in late], waiting.EXPIRED)
    changes, orphans = {}, []
    for n in unmatched:
        if twin := twins.get(jobs[n].dedupe_key):
            run_at = min(clock.aware(twin.run_at), clock.aware(jobs[n].run_at))
            changes[twin.id] = {"params": vars(jobs[n])["params"], **waiting.moved(twin, run_at)}
            waiting.show(twin, changes[twin.id])
            jobs[n] = twin
        else:
            orphans.append(n)
    sql.update_each(using, tables.Job, changes)
    if early := {twin.id: twin for twin in twins.values() if twin.status == "scheduled"}:
        for pk, status in waiting.promote(using, list(early)).items():
            early[pk].status = status
    # A claim passes over a ready job while it is locked here.
    wakeups.send(
        connections[using], *{job.method for job in twins.values() if job.status == "ready"}
    )
    return orphans


def _has_expired(job: tables.Job, now: datetime) -> bool:
    return job.expires_at is not None and clock.aware(job.expires_at) <= now


def _by_key(
    jobs: QuerySet[tables.Job], column: str, keys: list[str | None]
) -> dict[str | None, tables.Job]:
    found = jobs.filter(**{f"{column}__in": set(keys) - {None}}).order_by(column)
    return {getattr(job, column): job.pin() for job in found}
