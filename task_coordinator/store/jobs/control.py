"""What users do to jobs from outside. Each function passes over jobs whose status forbids it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, TypeAlias

from django.db import connections
from django.db.models import Q, QuerySet
from django.db.models.signals import post_delete, pre_delete

from task_coordinator.db import batching, clock, sql
from task_coordinator.store import tables, transitions, wakeups
from task_coordinator.store.attempts import recording
from task_coordinator.store.jobs.selected import Selected
from task_coordinator.store.waiting import dependencies, due, turns
from task_coordinator.values.statuses import FINAL, UNFINISHED, UNSUCCESSFUL, WAITING

Action: TypeAlias = Callable[[str, Selected], int]

_TO_MOVE = ("status", "turn", "attempt", "started_at", "run_at", "expires_at")


def in_batches(
    using: str, ids: Sequence[int], action: Action, matching: QuerySet[Any] | None = None
) -> int:
    """Applies one of the functions below, in short transactions, and counts what it changed.

    With `matching`, a row is passed over unless it is in that queryset once it is locked.
    """
    changed = 0
    for batch in batching.split(sorted(set(ids))):
        # The savepoint keeps a ProtectedError from spoiling the caller's transaction.
        with sql.writing(using, savepoint=True):
            changed += action(using, Selected(batch, matching))
    return changed


def cancel(using: str, selected: Selected) -> int:
    # The weaker lock does not wait for a transaction that is scheduling a job after these.
    statuses = dict(_locked(using, selected, UNFINISHED, no_key=True).values_list("id", "status"))
    idle = [pk for pk, status in statuses.items() if status in WAITING]
    due.cancel(using, idle, recording.CANCELLED)
    # A running job stays so until its worker has stopped the handler.
    if running := [pk for pk, status in statuses.items() if status == "running"]:
        tables.jobs(using).filter(id__in=running).update(cancel_requested=True)
        wakeups.send(connections[using], wakeups.CANCEL)
    return len(idle) + len(running)


def retry(using: str, selected: Selected) -> int:
    rows = _locked(using, selected, UNSUCCESSFUL).values_list("id", "interval_lock_id")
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


def reschedule(using: str, selected: Selected, run_at: datetime | None) -> int:
    """`None` makes the jobs due now."""
    jobs = list(_locked(using, selected, WAITING).only(*_TO_MOVE))
    _move(using, jobs, run_at or clock.now(using))
    return len(jobs)


def requeue(using: str, methods: Sequence[str]) -> int:
    """Takes back a batch of jobs that an update() has left ready, though they must wait."""
    if not methods:
        return 0
    with sql.writing(using) as connection:
        lacks_turn = Q(serial_key__isnull=False, turn=None)
        ready = tables.jobs(using).filter(status="ready", method__in=methods)
        early = ready.filter(Q(run_at__gt=clock.now(using)) | lacks_turn)
        if jobs := list(due.lock_skipping(early).only(*_TO_MOVE)[: batching.ROWS]):
            _move(using, jobs, None)
            wakeups.send(connection, *methods)  # There may be more.
    return len(jobs)


def delete(using: str, selected: Selected) -> int:
    """A running job is passed over: without its row, its key and limit would be free too soon."""
    chosen = list(_locked(using, selected, (*WAITING, *FINAL)).values_list("id", flat=True))
    turns.give_up(using, chosen)
    dependencies.forget(using, chosen)
    tables.jobs(using).filter(original_id__in=chosen).update(original=None)
    due.erase(tables.Attempt.objects.using(using).filter(job_id__in=chosen))
    if pre_delete.has_listeners(tables.Job) or post_delete.has_listeners(tables.Job):
        # A receiver may read any field, and cannot load one once the row is gone.
        for batch in batching.split(chosen, batching.WHOLE_ROWS):
            tables.jobs(using).filter(id__in=batch).delete()
    else:
        tables.jobs(using).filter(id__in=chosen).only("id").delete()
    return len(chosen)


def _move(using: str, jobs: list[tables.Job], run_at: datetime | None) -> None:
    """Makes locked, waiting jobs wait for `run_at`, or else for their own times."""
    # A job that has started keeps its turn, as it does while it backs off or snoozes.
    leaving = [
        job for job in jobs if job.status == "blocked" or not (job.attempt or job.started_at)
    ]
    turns.give_up(using, [job.id for job in leaving])
    changes = {}
    for job in jobs:
        at, has_needs = run_at or clock.aware(job.run_at), job.status == "blocked" and not job.turn
        changes[job.id] = transitions.reschedule(at, has_needs) | due.moved(job, at)
    sql.update_each(using, tables.Job, changes)
    _promote(using, [*changes])


def _locked(
    using: str, selected: Selected, statuses: Sequence[str], no_key: bool = False
) -> QuerySet[tables.Job]:
    return selected.lock(due.having(using, selected.ids, statuses), no_key)


def _promote(using: str, ids: Sequence[int]) -> None:
    due.promote(using, ids)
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
