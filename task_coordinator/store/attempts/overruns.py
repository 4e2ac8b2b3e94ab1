"""Remembers the places of runs that nobody could stop, for whatever starts there next."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from task_coordinator.db import sql
from task_coordinator.store import tables
from task_coordinator.store.attempts.claims import Claim


def leave(using: str, claims: Sequence[Claim], now: datetime) -> None:
    places = sorted({place for claim in claims for place in _places(claim)})
    marks = [tables.Overrun(place=place, created_at=now) for place in places]
    tables.Overrun.objects.using(using).bulk_create(marks, ignore_conflicts=True)


def mark(connection: BaseDatabaseWrapper, claims: Sequence[Claim]) -> None:
    """Sets `overruns` on the first claim in each such place."""
    successors = {place: claim for claim in reversed(claims) for place in _places(claim)}
    params = {"places": sql.array(connection, [*successors])}
    for (place,) in sql.run(connection, _find_sql(sql.dialect(connection)), params):
        successors[place].overruns = True


def clear(claim: Claim) -> None:
    """Forgets its places once it has sent the warning, and no sooner: a claim may never start."""
    marks = tables.Overrun.objects.using(claim.job.database)
    with suppress(Error):  # A second warning is harmless.
        marks.filter(place__in=_places(claim), created_at__lte=claim.job.started_at).delete()


def _places(claim: Claim) -> list[str]:
    job = claim.job
    places = {
        "job": claim.id,
        "schedule": job.interval_lock_id,
        "serial": job.serial_key,
        "method": claim.handler.concurrency and claim.handler.method,
    }
    return [f"{kind} {name}" for kind, name in places.items() if name]


@cache
def _find_sql(dialect: sql.Dialect) -> str:
    places = dialect.among("places", "text")
    return f"SELECT place FROM task_coordinator_overrun WHERE place {places}"
