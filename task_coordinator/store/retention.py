"""Prunes finished jobs in short batches. A method that this process does not know is left alone."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime, timedelta

from django.db.models import DO_NOTHING, SET_NULL, Exists, F, OuterRef, QuerySet

from task_coordinator import registry
from task_coordinator.conf import conf
from task_coordinator.store import clock, control, dependencies, limits, sql, tables

RUNS_PER_SCHEDULE = 1000
_BATCH = 500
_OVERRUNS_KEPT = timedelta(days=31)


def prune(using: str) -> Iterator[int]:
    """One sweep. It yields the size of each batch, so that the caller can rest or stop."""
    now = clock.now(using)
    for status, kept in conf().retention.items():
        if kept is not None:
            old = tables.jobs_with_status(using, status).filter(finished_at__lt=now - kept)
            yield from _delete(using, old)
    yield from _trim_schedules(using)
    yield from _prune_bookkeeping(using, now)


def _trim_schedules(using: str) -> Iterator[int]:
    schedules = tables.IntervalLock.objects.using(using)
    crowded = schedules.filter(runs_kept__gt=RUNS_PER_SCHEDULE, method__in=[*registry.known()])
    for pk, counted in list(crowded.values_list("id", "runs_kept")):
        runs = tables.jobs(using).filter(interval_lock_id=pk)
        newest = runs.order_by("-tick").values_list("tick", flat=True)
        if surplus := newest[RUNS_PER_SCHEDULE : RUNS_PER_SCHEDULE + 1]:
            yield from _delete(using, runs.filter(tick__lte=surplus[0], finished_at__isnull=False))
        schedules.filter(id=pk, runs_kept__gte=counted).update(
            runs_kept=F("runs_kept") - counted + runs.count()
        )


def _prune_bookkeeping(using: str, now: datetime) -> Iterator[int]:
    for handler in registry.known().values():
        while count := limits.prune_uses(using, handler, now):
            yield count
    stale = tables.Overrun.objects.using(using).filter(created_at__lt=now - _OVERRUNS_KEPT)
    if stale.exists():
        yield stale.delete()[0]


def _delete(using: str, jobs: QuerySet[tables.Job]) -> Iterator[int]:
    spare = _spare(using, jobs.filter(method__in=[*registry.known()]))
    while ids := list(spare.values_list("id", flat=True)[:_BATCH]):
        with sql.writing(using):
            batch = tables.jobs(using).filter(id__in=ids).select_for_update(skip_locked=True)
            locked = list(batch.values_list("id", flat=True))
            # Asked again under the lock: a dependant may have committed since.
            chosen = list(spare.filter(id__in=locked).values_list("id", flat=True))
            count = control.delete(using, chosen)
        if not count:
            return
        yield count


def _spare(using: str, jobs: QuerySet[tables.Job]) -> QuerySet[tables.Job]:
    follow_ups = tables.jobs(using).filter(original_id=OuterRef("id"), finished_at=None)
    jobs = jobs.filter(~dependencies.is_needed(using), ~Exists(follow_ups))
    # Pruning must never cascade into a site's own rows, or be stopped by them.
    for relation in tables.Job._meta.get_fields(include_hidden=True):
        if getattr(relation, "on_delete", DO_NOTHING) not in (DO_NOTHING, SET_NULL):
            holders = relation.related_model._base_manager.using(using)  # type: ignore[union-attr]
            jobs = jobs.filter(~Exists(holders.filter(**{relation.field.name: OuterRef("id")})))  # type: ignore[union-attr]
    return jobs
