"""What users do to jobs from outside. Each function passes over jobs whose status forbids it."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any

from django.db.models import Q, QuerySet
from django.db.models.signals import post_delete, pre_delete

from task_coordinator.db import batching, compat, database
from task_coordinator.models import Attempt, IntervalLock, Job
from task_coordinator.models.fields import InstantField
from task_coordinator.models.operations import Targets
from task_coordinator.store import querysets, transitions, wakeups
from task_coordinator.store.targets import in_batches, lock
from task_coordinator.store.waiting import cancelling, dependencies, turns
from task_coordinator.values import instants
from task_coordinator.values.statuses import FINAL, UNFINISHED, UNSUCCESSFUL, WAITING, Status

_TO_MOVE = ("status", "turn", "attempt", "started_at", "run_at", "expires_at")


def cancel(targets: Targets) -> int:
    return in_batches(targets, _cancel)


def retry(targets: Targets) -> int:
    return in_batches(targets, _retry)


def reschedule(targets: Targets, run_at: datetime | None) -> int:
    """`None` makes the jobs due now."""
    return in_batches(targets, partial(_reschedule, run_at=run_at))


def delete(targets: Targets) -> int:
    """A running job is passed over: without its row, its key and limit would be free too soon."""
    return in_batches(targets, _delete)


def set_first_status(using: str, jobs: Sequence[Job]) -> None:
    """Makes jobs from create() wait for their time and their turn, as those of schedule() do."""
    if new := [job for job in jobs if job.status == Status.READY and job.turn is None]:
        now = database(using).now()
        for job in new:
            is_due = instants.aware(InstantField().get_prep_value(job.run_at)) <= now
            job.status, job.turn = transitions.first_status(is_due, bool(job.serial_key), False)


def requeue(using: str, methods: Sequence[str]) -> int:
    """Takes back a batch of jobs that an update() has left ready, though they must wait."""
    if not methods:
        return 0
    db = database(using)
    with db.transaction():
        ready = querysets.jobs(using).filter(status=Status.READY, method__in=methods)
        early = ready.filter(Q(run_at__gt=db.now()) | Q(serial_key__isnull=False, turn=None))
        if jobs := [*querysets.lock_skipping(early).only(*_TO_MOVE)[: batching.ROWS]]:
            _move(using, jobs, None)
            wakeups.send(using, *methods)  # There may be more.
    return len(jobs)


def times_when_moved(job: Job, run_at: datetime) -> dict[str, datetime | None]:
    """A job's expiry moves with the time that it is due."""
    shift = run_at - instants.aware(job.run_at)
    return {
        "run_at": run_at,
        "expires_at": job.expires_at and instants.aware(job.expires_at) + shift,
    }


def _cancel(targets: Targets) -> int:
    # The weaker lock does not wait for a transaction that is scheduling a job after these.
    ids = [*_locked(targets, UNFINISHED, no_key=True).values_list("id", flat=True)]
    cancelled = cancelling.cancel(targets.using, ids, cancelling.ON_REQUEST)
    if running := transitions.REQUEST_CANCEL.apply(targets.using, set(ids) - set(cancelled)):
        wakeups.send(targets.using, wakeups.CANCEL)
    return len(cancelled) + len(running)


def _retry(targets: Targets) -> int:
    using = targets.using
    schedules = dict(_locked(targets, UNSUCCESSFUL).values_list("id", "interval_lock_id"))
    if not (ids := _one_run_per_schedule(using, schedules)):
        return 0
    turns.give_up(using, ids)
    dependencies.reopen(using, ids)
    blocked = dependencies.with_needs(using, ids)
    for has_needs, group in ((True, blocked), (False, set(ids) - blocked)):
        transitions.RETRY.apply(using, group, status=transitions.waiting_status(has_needs))
    transitions.PROMOTE.apply(using, ids)
    return len(ids)


def _reschedule(targets: Targets, run_at: datetime | None) -> int:
    jobs = [*_locked(targets, WAITING).only(*_TO_MOVE)]
    _move(targets.using, jobs, run_at or database(targets.using).now())
    return len(jobs)


def _delete(targets: Targets) -> int:
    using = targets.using
    ids = [*_locked(targets, (*WAITING, *FINAL)).values_list("id", flat=True)]
    turns.give_up(using, ids)
    dependencies.forget(using, ids)
    jobs = querysets.jobs(using)
    jobs.filter(original_id__in=ids).update(original=None)
    compat.erase(Attempt.objects.using(using).filter(job_id__in=ids))
    if pre_delete.has_listeners(Job) or post_delete.has_listeners(Job):
        # Load whole rows: a receiver may read any field, and cannot once the row is gone.
        for batch in batching.split(ids, batching.WHOLE_ROWS):
            jobs.filter(id__in=batch).delete()
    else:
        jobs.filter(id__in=ids).only("id").delete()
    return len(ids)


def _move(using: str, jobs: list[Job], run_at: datetime | None) -> None:
    """Makes locked, waiting jobs wait for `run_at`, or else for their own times."""
    # A job that has started keeps its turn, as it does while it backs off or snoozes.
    leaving = [
        job for job in jobs if job.status == Status.BLOCKED or not (job.attempt or job.started_at)
    ]
    turns.give_up(using, [job.id for job in leaving])
    rows = [
        {"id": job.id, "status": transitions.waiting_status(job.waits_for_other_jobs)}
        | times_when_moved(job, run_at or instants.aware(job.run_at))
        for job in jobs
    ]
    transitions.RESCHEDULE.apply_each(using, rows)
    transitions.PROMOTE.apply(using, [job.id for job in jobs])


def _locked(targets: Targets, statuses: Sequence[str], no_key: bool = False) -> QuerySet[Job]:
    return lock(targets, querysets.jobs_by_id(targets.using, targets.ids, statuses), no_key)


def _one_run_per_schedule(using: str, schedules: dict[int, Any]) -> list[int]:
    """Drops the runs that would be a second unfinished one of their schedule."""
    involved = {schedule for schedule in schedules.values() if schedule}
    rows = IntervalLock.objects.using(using).filter(id__in=involved).order_by("id")
    list(rows.select_for_update(no_key=True).values_list("id"))
    runs = querysets.jobs(using).filter(interval_lock_id__in=involved, finished_at=None)
    busy: set[int | None] = set(runs.values_list("interval_lock_id", flat=True))
    chosen = []
    for pk, schedule in reversed(schedules.items()):
        if schedule is None or schedule not in busy:
            busy.add(schedule)
            chosen.append(pk)
    return chosen
