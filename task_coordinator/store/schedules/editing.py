"""Stores schedules, and carries out what users ask of them."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any

from django.db import connections
from django.db.models import F, QuerySet

from task_coordinator.config import definitions, registry
from task_coordinator.config.definitions import Definition
from task_coordinator.db import batching, clock, sql
from task_coordinator.exceptions import InvalidTransition
from task_coordinator.store import tables, transitions, wakeups
from task_coordinator.store.cluster import leases
from task_coordinator.store.jobs.selected import Selected
from task_coordinator.store.schedules import ticks
from task_coordinator.values import payloads
from task_coordinator.values.spelling import quote

#: The most ticks that one backoff skips.
LONGEST_BACKOFF = 64

Edit = Callable[["tables.IntervalLock", datetime], transitions.Changes]


def save(
    using: str, wanted: Sequence[Definition], declared_by: int | None = None
) -> list[Definition]:
    """Creates or updates schedules. Their pauses and skips stay as they are.

    A processor must not wait for a caller's transaction, so it gets back those that are locked.
    """
    saved: set[str] = set()
    for batch in batching.split(sorted(wanted, key=lambda definition: definition.name)):
        with sql.writing(using) as connection:
            now = clock.now(using)
            values = {d.name: asdict(d) | {"next_run_at": _next_tick(d, now)} for d in batch}
            # A time that cannot be read must not keep the other schedules from being stored.
            named = _all(using).filter(name__in=values).defer("next_run_at").order_by("name")
            missing = values.keys() - set(named.values_list("name", flat=True))
            new = [tables.IntervalLock(**values[name]) for name in values if name in missing]
            _all(using).bulk_create(new, ignore_conflicts=True)
            rows = list(named.select_for_update(no_key=True, skip_locked=declared_by is not None))
            changes = {row.id: values[row.name] for row in rows if _differs(row, values[row.name])}
            sql.update_each(using, tables.IntervalLock, changes)
            _all(using).filter(id__in=[row.id for row in rows]).update(declared_by=declared_by)
            if rows:
                wakeups.send(connection, wakeups.TICK)
        saved.update(row.name for row in rows)
    return [definition for definition in wanted if definition.name not in saved]


def merge(using: str, schedule: tables.IntervalLock, untouched: Iterable[str]) -> bool:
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


def edit(using: str, pk: int, change: Edit) -> bool:
    """Applies one of the functions below, and tells whether the schedule still exists."""
    with sql.writing(using, savepoint=True) as connection:
        if schedule := _lock(using, pk):
            _all(using).filter(id=pk).update(**change(schedule, clock.now(using)))
            wakeups.send(connection, wakeups.TICK)
    return schedule is not None


def pause(schedule: tables.IntervalLock, now: datetime) -> transitions.Changes:
    return {"paused": True}


def resume(schedule: tables.IntervalLock, now: datetime) -> transitions.Changes:
    next_run_at = schedule.rule.next_after(now) if schedule.paused else schedule.next_run_at
    return {"paused": False, "next_run_at": next_run_at}


def backoff(schedule: tables.IntervalLock, now: datetime, factor: float) -> transitions.Changes:
    last = schedule.last_backoff
    runs = tables.jobs(schedule._state.db or "").filter(interval_lock_id=schedule.id)
    if last and runs.filter(status="succeeded", started_at__gt=schedule.backed_off_at).exists():
        last = 0
    skips = math.ceil(min(last * factor, LONGEST_BACKOFF)) or 1
    return {"skips_left": skips, "last_backoff": skips, "backed_off_at": now}


def run_now(using: str, pk: int) -> tables.Job:
    with sql.writing(using, savepoint=True):
        schedule = _lock(using, pk)
        is_known = schedule is not None and schedule.method in registry.entries()
        if schedule and is_known:
            params = payloads.encode_params(schedule.params, payloads.NO_SIZE_LIMIT)
            if added := ticks.add_runs(using, [(schedule, clock.now(using), params)]):
                _all(using).filter(id=pk).update(runs_kept=F("runs_kept") + 1)
                return tables.jobs(using).get(id=added.pop()).pin()
    if schedule is None:
        raise InvalidTransition("The schedule has been deleted.")
    registry.require(schedule.method)
    raise InvalidTransition(
        f"The schedule {quote(schedule.name)} has an unfinished run. Wait for it, or cancel it."
    )


def delete(using: str, selected: Selected) -> int:
    """Their runs stay, as ordinary jobs."""
    plain: QuerySet[tables.IntervalLock] = QuerySet(tables.IntervalLock, using=using)
    chosen = list(selected.lock(plain.filter(id__in=selected.ids)).values_list("id", flat=True))
    tables.jobs(using).filter(interval_lock_id__in=chosen).update(interval_lock=None)
    plain.filter(id__in=chosen).delete()
    wakeups.send(connections[using], wakeups.TICK)
    return len(chosen)


def _differs(row: tables.IntervalLock, values: Mapping[str, Any]) -> bool:
    if any(getattr(row, name) != values[name] for name in definitions.PARSERS):
        return True
    # To Python, 1 equals True.
    old, new = (json.dumps(p, sort_keys=True, default=str) for p in (row.params, values["params"]))
    return old != new


def _next_tick(wanted: Definition, now: datetime) -> datetime:
    rule = definitions.rule_of(wanted.interval, wanted.offset, wanted.cron, wanted.timezone)
    return rule.next_after(now)


def _lock(using: str, pk: int) -> tables.IntervalLock | None:
    return _all(using).filter(id=pk).select_for_update(no_key=True).first()


def _all(using: str) -> QuerySet[tables.IntervalLock]:
    return tables.IntervalLock.objects.using(using)
