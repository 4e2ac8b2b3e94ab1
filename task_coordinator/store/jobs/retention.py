"""Prunes finished jobs in short batches. A method that this process does not know is left alone."""

from __future__ import annotations

import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from django.db import OperationalError
from django.db.models import F, ManyToOneRel, QuerySet

from task_coordinator.config import registry
from task_coordinator.config.conf import conf
from task_coordinator.db import batching, compat, database, errors
from task_coordinator.models import IntervalLock, Job, Overrun
from task_coordinator.models.operations import Targets
from task_coordinator.store import querysets
from task_coordinator.store.cluster import limits
from task_coordinator.store.jobs import control
from task_coordinator.store.waiting import dependencies
from task_coordinator.values.statuses import FINAL

RUNS_PER_SCHEDULE = 1000
#: The seconds that a batch should take. Large params and delete receivers make batches smaller.
_BATCH_TIME = 0.1
_OVERRUNS_KEPT = timedelta(days=31)


def prune(using: str) -> Iterator[int]:
    """One sweep. It yields the size of each batch, so that the caller can rest or stop."""
    now = database(using).now()
    for status, kept in conf().retention.items():
        if kept is not None:
            old = querysets.jobs_by_status(using, status).filter(finished_at__lt=now - kept)
            for method in registry.known():
                yield from _delete(using, old.filter(method=method), "finished_at")
    yield from _trim_schedules(using)
    yield from _prune_bookkeeping(using, now)


def _trim_schedules(using: str) -> Iterator[int]:
    schedules = IntervalLock.objects.using(using)
    crowded = schedules.filter(runs_kept__gt=RUNS_PER_SCHEDULE, method__in=[*registry.known()])
    for pk, counted in list(crowded.values_list("id", "runs_kept")):
        runs = querysets.jobs(using).filter(interval_lock_id=pk)
        newest = runs.order_by("-tick").values_list("tick", flat=True)
        if surplus := newest[RUNS_PER_SCHEDULE : RUNS_PER_SCHEDULE + 1]:
            old = runs.filter(tick__lte=surplus[0], finished_at__isnull=False)
            yield from _delete(using, old, "tick")
        with database(using).transaction():
            row = schedules.filter(id=pk, runs_kept__gte=counted)
            if row.select_for_update(skip_locked=True, no_key=True).exists():
                row.update(runs_kept=F("runs_kept") - counted + runs.count())
        yield 0


def _prune_bookkeeping(using: str, now: datetime) -> Iterator[int]:
    for handler in registry.known().values():
        while count := limits.prune_uses(using, handler, now):
            yield count
    stale = Overrun.objects.using(using).filter(created_at__lt=now - _OVERRUNS_KEPT)
    if stale.exists():
        yield compat.erase(stale)


def _delete(using: str, jobs: QuerySet[Job], order: str) -> Iterator[int]:
    """Walks an index once, so that jobs which have to stay never stand in the way of the rest."""
    rest = ordered = jobs.order_by(order).values_list("id", order)
    size, position, kept_there = 1, None, 0
    while page := list(rest[kept_there : kept_there + size]):
        began = time.monotonic()
        deleted = _delete_deletable(using, dict(page), order)
        if page[-1][1] != position:
            position, kept_there = page[-1][1], 0
            rest = ordered.filter(**{f"{order}__gte": position})
        kept_there += sum(at == position and pk not in deleted for pk, at in page)
        affordable = int(len(page) * _BATCH_TIME / max(time.monotonic() - began, 1e-3))
        size = max(min(affordable, 4 * size, batching.ROWS), 1)
        yield len(deleted)


def _delete_deletable(using: str, found: dict[int, datetime], order: str) -> set[int]:
    # Asked before the lock too, as locking writes to every row.
    if not (ids := _deletable(using, set(found))):
        return set()
    try:
        with database(using).transaction():
            batch = querysets.jobs_by_id(using, ids, FINAL).select_for_update(skip_locked=True)
            # A job may have been retried since, and a dependant may have committed.
            unchanged = {
                pk
                for pk, at, method in batch.values_list("id", order, "method")
                if at == found[pk] and method in registry.known()
            }
            chosen = _deletable(using, unchanged)
            control.delete(Targets(using, [*chosen]))
    except OperationalError as error:
        if errors.kind(error) is not errors.ErrorKind.CONTENTION:
            raise
        return set()  # A caller holds a row that points to one of them. The next sweep tries again.
    return chosen


def _deletable(using: str, ids: set[int]) -> set[int]:
    """Those of the jobs that nothing needs."""
    follow_ups = querysets.jobs(using).filter(original_id__in=ids, finished_at=None)
    needed = dependencies.needed(using, ids) | {*follow_ups.values_list("original_id", flat=True)}
    for field in _holding_fields():
        holders = field.model._base_manager.using(using).filter(**{f"{field.attname}__in": ids})
        needed.update(holders.order_by().values_list(field.attname, flat=True).distinct())
    return ids - needed


def _holding_fields() -> Iterator[Any]:
    """A site's own references to jobs: pruning must never cascade into one, or be stopped by it."""
    for relation in Job._meta.get_fields(include_hidden=True):
        if isinstance(relation, ManyToOneRel):
            field: Any = relation.field
            action = getattr(relation.on_delete, "__name__", "")
            is_loose = action == "DO_NOTHING" and not field.db_constraint
            if not (is_loose or action in ("SET_NULL", "DB_SET_NULL")):
                yield field
