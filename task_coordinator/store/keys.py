"""Idempotency and dedupe keys. Unique indexes hold them; a job that one refuses finds its twin."""

from __future__ import annotations

from collections.abc import Sequence

from django.db.models import QuerySet

from task_coordinator.store import clock, sql, tables, waiting
from task_coordinator.store.rows import Rows


def add(using: str, rows: Rows) -> tuple[list[tables.Job], list[int]]:
    """The job that stands for each row, and the ids of those that are new."""
    jobs = rows.as_jobs(using)
    # Callers that take their keys in one order cannot deadlock.
    pending = sorted(
        range(rows.count), key=lambda n: (jobs[n].idempotency_key or "", jobs[n].dedupe_key or "")
    )
    added: set[int] = set()
    while pending:  # A twin can be claimed or pruned between the refusal and the search for it.
        added |= rows.take(pending).insert_new(using, tables.Job)
        refused = [n for n in pending if jobs[n].id not in added]
        pending = [n for batch in sql.batches(refused) for n in _find_twins(using, jobs, batch)]
    return jobs, sorted(added)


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
    return orphans


def _by_key(
    jobs: QuerySet[tables.Job], column: str, keys: list[str | None]
) -> dict[str | None, tables.Job]:
    found = jobs.filter(**{f"{column}__in": set(keys) - {None}}).order_by(column)
    return {getattr(job, column): job.pin() for job in found}
