"""Stores schedules, and carries out what users ask of them."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any

from django.db.models import F, QuerySet

from task_coordinator.config import definitions, registry
from task_coordinator.config.definitions import Definition
from task_coordinator.db import batching, database
from task_coordinator.exceptions import InvalidTransition
from task_coordinator.models import IntervalLock, Job
from task_coordinator.models.operations import Targets
from task_coordinator.store import querysets, wakeups
from task_coordinator.store.cluster import leases
from task_coordinator.store.schedules import ticks
from task_coordinator.store.targets import in_batches, lock
from task_coordinator.values import payloads
from task_coordinator.values.spelling import quote
from task_coordinator.values.statuses import Status

#: The most ticks that one backoff skips.
LONGEST_BACKOFF = 64


def save(
    using: str, wanted: Sequence[Definition], declared_by: int | None = None
) -> list[Definition]:
    """Creates or updates schedules. Their pauses and skips stay as they are.

    A processor must not wait for a caller's transaction, so it gets back those that are locked.
    """
    saved: set[str] = set()
    for batch in batching.split(sorted(wanted, key=lambda definition: definition.name)):
        with database(using).transaction():
            now = database(using).now()
            values = {d.name: asdict(d) | {"next_run_at": _next_tick(d, now)} for d in batch}
            # A time that cannot be read must not keep the other schedules from being stored.
            named = _all(using).filter(name__in=values).defer("next_run_at").order_by("name")
            missing = values.keys() - set(named.values_list("name", flat=True))
            new = [IntervalLock(**values[name]) for name in values if name in missing]
            _all(using).bulk_create(new, ignore_conflicts=True)
            rows = list(named.select_for_update(no_key=True, skip_locked=declared_by is not None))
            changed = [
                IntervalLock(**values[row.name]) for row in rows if _differs(row, values[row.name])
            ]
            # An upsert, since bulk_update() takes a millisecond for each row.
            _all(using).bulk_create(
                changed,
                update_conflicts=True,
                unique_fields=["name"],
                update_fields=[*definitions.PARSERS, "next_run_at"],
            )
            _all(using).filter(id__in=[row.id for row in rows]).update(declared_by=declared_by)
            if rows:
                wakeups.send(using, wakeups.TICK)
        saved.update(row.name for row in rows)
    return [definition for definition in wanted if definition.name not in saved]


def merge(using: str, schedule: IntervalLock, untouched: Iterable[str]) -> bool:
    """Locks an instance's row, and copies those fields from it. Tells if the definitions differ."""
    if (stored := _lock(using, schedule.pk)) is None:
        return False
    vars(schedule).update({name: getattr(stored, name) for name in untouched})
    return _differs(stored, {name: getattr(schedule, name) for name in definitions.PARSERS})


def adopt(using: str, processor: int) -> None:
    """Stores our definition of each schedule that a processor which has gone stored last.

    During a rolling deploy an old processor may start after the new ones.
    """
    stored = _all(using).filter(declared_by__isnull=False)
    orphans = stored.exclude(declared_by__in=leases.live(using).values("id"))
    declared = definitions.declared()
    names = orphans.values_list("name", flat=True) if declared else ()
    save(using, [declared[name] for name in names if name in declared], processor)


def pause(using: str, pk: int) -> bool:
    return _edit(using, pk, lambda schedule, now: {"paused": True})


def resume(using: str, pk: int) -> bool:
    def changes(schedule: IntervalLock, now: datetime) -> dict[str, Any]:
        next_run_at = schedule.rule.next_after(now) if schedule.paused else schedule.next_run_at
        return {"paused": False, "next_run_at": next_run_at}

    return _edit(using, pk, changes)


def skip(using: str, pk: int, ticks: int) -> bool:
    return _edit(using, pk, lambda schedule, now: {"skips_left": ticks})


def backoff(using: str, pk: int, factor: float) -> bool:
    def changes(schedule: IntervalLock, now: datetime) -> dict[str, Any]:
        last = schedule.last_backoff
        successes = querysets.jobs(using).filter(interval_lock_id=pk, status=Status.SUCCEEDED)
        if last and successes.filter(started_at__gt=schedule.backed_off_at).exists():
            last = 0
        skips = math.ceil(min(last * factor, LONGEST_BACKOFF)) or 1
        return {"skips_left": skips, "last_backoff": skips, "backed_off_at": now}

    return _edit(using, pk, changes)


def run_now(using: str, pk: int) -> Job:
    with database(using).transaction(savepoint=True):
        schedule = _lock(using, pk)
        is_known = schedule is not None and schedule.method in registry.entries()
        if schedule and is_known:
            params = payloads.encode_params(schedule.params, payloads.NO_SIZE_LIMIT)
            if added := ticks.add_runs(using, [(schedule, database(using).now(), params)]):
                _all(using).filter(id=pk).update(runs_kept=F("runs_kept") + 1)
                return querysets.jobs(using).get(id=added.pop()).pin()
    if schedule is None:
        raise InvalidTransition("The schedule has been deleted.")
    registry.require(schedule.method)
    raise InvalidTransition(
        f"The schedule {quote(schedule.name)} has an unfinished run. Wait for it, or cancel it."
    )


def delete(targets: Targets) -> int:
    """Their runs stay, as ordinary jobs."""
    return in_batches(targets, _delete)


def _delete(targets: Targets) -> int:
    using = targets.using
    plain: QuerySet[IntervalLock] = QuerySet(IntervalLock, using=using)
    ids = [*lock(targets, plain.filter(id__in=targets.ids)).values_list("id", flat=True)]
    querysets.jobs(using).filter(interval_lock_id__in=ids).update(interval_lock=None)
    plain.filter(id__in=ids).delete()
    wakeups.send(using, wakeups.TICK)
    return len(ids)


def _edit(using: str, pk: int, changes: Callable[[IntervalLock, datetime], dict[str, Any]]) -> bool:
    """Tells whether the schedule still exists."""
    db = database(using)
    with db.transaction(savepoint=True):
        if schedule := _lock(using, pk):
            _all(using).filter(id=pk).update(**changes(schedule, db.now()))
            wakeups.send(using, wakeups.TICK)
    return schedule is not None


def _differs(row: IntervalLock, values: Mapping[str, Any]) -> bool:
    if any(getattr(row, name) != values[name] for name in definitions.PARSERS):
        return True
    # To Python, 1 equals True.
    old, new = (json.dumps(p, sort_keys=True, default=str) for p in (row.params, values["params"]))
    return old != new


def _next_tick(wanted: Definition, now: datetime) -> datetime:
    rule = definitions.rule_of(wanted.interval, wanted.offset, wanted.cron, wanted.timezone)
    return rule.next_after(now)


def _lock(using: str, pk: int) -> IntervalLock | None:
    return _all(using).filter(id=pk).select_for_update(no_key=True).first()


def _all(using: str) -> QuerySet[IntervalLock]:
    return IntervalLock.objects.using(using)
