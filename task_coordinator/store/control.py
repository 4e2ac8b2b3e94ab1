"""What users do to jobs from outside. Each function passes over jobs whose status forbids it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import datetime

from django.db import connections
from django.db.models import QuerySet
from django.db.models.signals import post_delete, pre_delete

from task_coordinator.statuses import FINAL, UNFINISHED, UNSUCCESSFUL, WAITING
from task_coordinator.store import (
    batching,
    clock,
    dependencies,
    recording,
    sql,
    tables,
    transitions,
    turns,
    waiting,
    wakeups,
)


def in_batches(using: str, ids: Sequence[int], action: Callable[[str, Sequence[int]], int]) -> int:
    """Applies one of the functions below, in short transactions, and counts what it changed."""
    changed = 0
    for batch in batching.split(sorted(set(ids))):
        # The savepoint keeps a ProtectedError from spoiling the caller's transaction.
        with sql.writing(using, savepoint=True):
            changed += action(using, batch)
    return changed


def cancel(using: str, ids: Sequence[int]) -> int:
    # The weaker lock does not wait for a transaction that is scheduling a job after these.
    statuses = dict(_locked(using, ids, UNFINISHED, no_key=True).values_list("id", "status"))
    idle = [pk for pk, status in statuses.items() if status in WAITING]
    waiting.cancel(using, idle, recording.CANCELLED)
    # A running job stays so until its worker has stopped the handler.
    if running := [pk for pk, status in statuses.items() if status == "running"]:
        tables.jobs(using).filter(id__in=running).update(cancel_requested=True)
        wakeups.send(connections[using], wakeups.CANCEL)
    return len(idle) + len(running)


def retry(using: str, ids: Sequence[int]) -> int:
    rows = _locked(using, ids, UNSUCCESSFUL).values_list("id", "interval_lock_id")
    chosen = _one_run_per_schedule(using, dict(rows))
    if not chosen:
        return 0
    turns.give_up(using, chosen)
    dependencies.reopen(using, chosen)
    blocked = dependencies.with_needs(using, chosen)
    now = clock.now(using)
    for has_needs, group in ((True, blocked), (False, set(chosen) - blocked)):
        tables.jobs(using).filter(id__in=group).update(**transitions.retry(now, has_needs))
    _promote(using, chosen)
    return len(chosen)


def reschedule(using: str, ids: Sequence[int], run_at: datetime | None) -> int:
    """`None` makes the jobs due now."""
    run_at = run_at or clock.now(using)
    read = ("status", "turn", "attempt", "started_at", "run_at", "expires_at")
    jobs = list(_locked(using, ids, WAITING).only(*read))
    # A job that has started keeps its turn, as it does while it backs off or snoozes.
    leaving = [
        job for job in jobs if job.status == "blocked" or not (job.attempt or job.started_at)
    ]
    turns.give_up(using, [job.id for job in leaving])
    changes = {
        job.id: transitions.reschedule(run_at, job.status == "blocked" and not job.turn)
        | waiting.moved(job, run_at)
        for job in jobs
    }
    sql.update_each(using, tables.Job, changes)
    _promote(using, [*changes])
    return len(changes)


def delete(using: str, ids: Sequence[int]) -> int:
    """A running job is passed over: without its row, its key and limit would be free too soon."""
    chosen = list(_locked(using, ids, (*WAITING, *FINAL)).values_list("id", flat=True))
    turns.give_up(using, chosen)
    dependencies.forget(using, chosen)
    tables.jobs(using).filter(original_id__in=chosen).update(original=None)
    waiting.erase(tables.Attempt.objects.using(using).filter(job_id__in=chosen))
    if pre_delete.has_listeners(tables.Job) or post_delete.has_listeners(tables.Job):
        # A receiver may read any field, and cannot load one once the row is gone.
        for batch in batching.split(chosen, batching.WHOLE_ROWS):
            tables.jobs(using).filter(id__in=batch).delete()
    else:
        tables.jobs(using).filter(id__in=chosen).only("id").delete()
    return len(chosen)


def _locked(
    using: str, ids: Sequence[int], statuses: Sequence[str], no_key: bool = False
) -> QuerySet[tables.Job]:
    return waiting.having(using, ids, statuses).order_by("id").select_for_update(no_key=no_key)


def _promote(using: str, ids: Sequence[int]) -> None:
    waiting.promote(using, ids)
    wakeups.send(connections[using], wakeups.PROMOTE)


def _one_run_per_schedule(using: str, schedules: dict[int, int | None]) -> list[int]:
    """Drops the runs that would be a second unfinished one of their schedule."""
    involved = {schedule for schedule in schedules.values() if schedule}
    rows = tables.IntervalLock.objects.using(using).filter(id__in=involved).order_by("id")
    list(rows.select_for_update(no_key=True).values_list("id"))
    runs = tables.jobs(using).filter(interval_lock_id__in=involved, finished_at=None)
    busy: set[int | None] = set(runs.values_list("interval_lock_id", flat=True))
    chosen = []
    for pk, schedule in reversed(schedules.items()):
        if schedule is None or schedule not in busy:
            busy.add(schedule)
            chosen.append(pk)
    return chosen
