"""What users do to jobs from outside. Each function passes over jobs whose status forbids it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import datetime

from django.db import connections
from django.db.models import QuerySet

from task_coordinator.statuses import UNFINISHED, UNSUCCESSFUL, WAITING
from task_coordinator.store import (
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
    for batch in sql.batches(sorted(set(ids))):
        with sql.writing(using):
            changed += action(using, batch)
    return changed


def cancel(using: str, ids: Sequence[int]) -> int:
    statuses = dict(_locked(using, ids).values_list("id", "status"))
    idle = [pk for pk, status in statuses.items() if status in WAITING]
    waiting.cancel(using, idle, recording.CANCELLED)
    # A running job stays so until its worker has stopped the handler.
    if running := [pk for pk, status in statuses.items() if status == "running"]:
        tables.jobs(using).filter(id__in=running).update(cancel_requested=True)
        wakeups.send(connections[using], wakeups.CANCEL)
    return len(idle) + len(running)


def retry(using: str, ids: Sequence[int]) -> int:
    rows = _locked(using, ids).filter(status__in=UNSUCCESSFUL).values_list("id", "interval_lock_id")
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
    jobs = list(
        _locked(using, ids).filter(status__in=WAITING).only("run_at", "expires_at", "claim")
    )
    chosen = [job.id for job in jobs]
    # A job that has started keeps its turn, as it does while it backs off or snoozes.
    unstarted = tables.jobs(using).filter(id__in=chosen, started_at=None, attempt=0)
    in_line = tables.jobs(using).filter(id__in=chosen, status="blocked")
    turns.give_up(using, list((unstarted | in_line).values_list("id", flat=True)))
    blocked = dependencies.with_needs(using, chosen)
    changes = {
        job.id: transitions.reschedule(run_at, job.id in blocked) | waiting.moved(job, run_at)
        for job in jobs
    }
    sql.update_each(using, tables.Job, changes)
    _promote(using, chosen)
    return len(chosen)


def delete(using: str, ids: Sequence[int]) -> int:
    """A running job is passed over: without its row, its key and limit would be free too soon."""
    chosen = list(_locked(using, ids).exclude(status="running").values_list("id", flat=True))
    turns.give_up(using, chosen)
    dependencies.forget(using, chosen)
    tables.jobs(using).filter(original_id__in=chosen).update(original=None)
    tables.Attempt.objects.using(using).filter(job_id__in=chosen).only("id").delete()
    tables.jobs(using).filter(id__in=chosen).only("id").delete()
    return len(chosen)


def _locked(using: str, ids: Sequence[int]) -> QuerySet[tables.Job]:
    return tables.jobs(using).filter(id__in=ids).order_by("id").select_for_update()


def _promote(using: str, ids: Sequence[int]) -> None:
    waiting.promote(using, ids)
    wakeups.send(connections[using], wakeups.PROMOTE)


def _one_run_per_schedule(using: str, schedules: dict[int, int | None]) -> list[int]:
    """Drops the runs that would be a second unfinished one of their schedule."""
    involved = {schedule for schedule in schedules.values() if schedule}
    rows = tables.IntervalLock.objects.using(using).filter(id__in=involved).order_by("id")
    list(rows.select_for_update(no_key=True).values_list("id"))
    runs = tables.jobs(using).filter(interval_lock_id__in=involved, status__in=UNFINISHED)
    busy: set[int | None] = set(runs.values_list("interval_lock_id", flat=True))
    chosen = []
    for pk, schedule in reversed(schedules.items()):
        if schedule is None or schedule not in busy:
            busy.add(schedule)
            chosen.append(pk)
    return chosen
