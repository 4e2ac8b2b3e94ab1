"""A processor's sign of life, and the running jobs of processors that have lost it."""

from __future__ import annotations

import os
import secrets
import socket
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import psutil
from django.db import connections
from django.db.models import DateTimeField, Exists, Func, OuterRef, QuerySet
from django.db.models.functions import Now

from task_coordinator.config.conf import conf
from task_coordinator.config.registry import Handler
from task_coordinator.db import batching, clock, sql
from task_coordinator.store import tables
from task_coordinator.store.attempts.claims import Claim
from task_coordinator.values.durations import MICROSECOND


@dataclass(frozen=True)
class Profile:
    """What a processor tells the cluster about itself."""

    methods: list[str]
    schedules: list[str]
    slots: int
    id: int = field(default_factory=lambda: secrets.randbits(52))


def renew(using: str, profile: Profile, lease: timedelta | None = None) -> bool:
    """Tells whether the row had to be added."""
    lease = lease or conf().lease
    connection = connections[using]
    dialect = sql.dialect(connection)
    # One statement: a connection lost inside a transaction would keep the row from its successor.
    statement = f"""UPDATE task_coordinator_lease
        SET heartbeat_at = {dialect.now}, expires_at = {dialect.later(dialect.now, "%(lease)s")}
        WHERE id = %(id)s RETURNING id"""
    is_new = not sql.run(connection, statement, {"id": profile.id, "lease": lease // MICROSECOND})
    if is_new:
        now = clock.now(using)
        row = tables.Lease(**vars(profile), started_at=now, heartbeat_at=now)
        row.expires_at, row.host, row.pid = now + lease, socket.gethostname(), os.getpid()
        row.process_started = psutil.Process().create_time() - psutil.boot_time()
        _all(using).bulk_create([row], ignore_conflicts=True)
    return is_new


def save_faults(using: str, processor: int, faults: list[str]) -> None:
    _all(using).filter(id=processor).update(faults=faults)


def give_back(using: str, processor: int) -> None:
    _all(using).filter(id=processor).delete()


def live(using: str) -> QuerySet[tables.Lease]:
    if connections[using].vendor == "postgresql":
        return _all(using).filter(expires_at__gt=Now())
    # One long write blocks every heartbeat on SQLite. It has one host, so we look at the process.
    return _all(using).exclude(id__in=_without_process(using))


def any_expired(using: str) -> bool:
    return _expired(using).exists()


def orphans(
    using: str, handlers: Mapping[str, Handler], other_than: Collection[int] = ()
) -> list[Claim]:
    """A batch of the running jobs, of these methods, whose processor has no live lease."""
    running = tables.jobs_with_status(using, "running").filter(method__in=[*handlers])
    running = running.exclude(id__in=other_than).filter(
        ~Exists(live(using).filter(id=OuterRef("processor")))
    )
    if connections[using].vendor == "postgresql":
        # Nobody could renew while the server was down, so all get a lease's time to come back.
        up_since: Any = Func(function="pg_postmaster_start_time", output_field=DateTimeField())
        running = running.alias(settled=up_since + conf().lease).filter(settled__lt=Now())
    return _claims(running, handlers)


def held_by(
    using: str,
    handlers: Mapping[str, Handler],
    processor: int,
    workers: Collection[int],
    other_than: Collection[int] = (),
) -> list[Claim]:
    """A batch of the running jobs that bear the name of these workers."""
    running = tables.jobs_with_status(using, "running").exclude(id__in=other_than)
    return _claims(running.filter(processor=processor, worker__in=workers), handlers)


def standing(using: str, ids: Collection[int]) -> dict[int, tuple[int | None, bool]]:
    """For each job: the token of its claim, and whether it is to be cancelled."""
    rows = tables.jobs(using).filter(id__in=ids).values_list("id", "claim", "cancel_requested")
    return {pk: (token, is_cancelled) for pk, token, is_cancelled in rows}


def forget_expired(using: str) -> None:
    """Deletes the leases of dead processors, once all their jobs are recovered."""
    running = tables.jobs_with_status(using, "running").filter(processor=OuterRef("id"))
    dead = _expired(using).filter(~Exists(running))
    if dead.exists():
        with sql.writing(using):
            # Locked first, so that a lease which is renewed at this moment stays.
            ids = [*dead.select_for_update(skip_locked=True).values_list("id", flat=True)]
            _all(using).filter(id__in=ids).delete()


def _expired(using: str) -> QuerySet[tables.Lease]:
    if connections[using].vendor == "postgresql":
        return _all(using).filter(expires_at__lte=Now())
    return _all(using).filter(id__in=_without_process(using))


def _claims(running: QuerySet[tables.Job], handlers: Mapping[str, Handler]) -> list[Claim]:
    now = time.monotonic()
    # Params are loaded only if a backoff or a receiver reads them.
    jobs = running.defer("params", "result")[: batching.ROWS]
    return [Claim.on(job.pin(), job.claim, handlers[job.method], now) for job in jobs]  # type: ignore[arg-type]


def _without_process(using: str) -> list[int]:
    """The dead are listed, not the living, as a processor can start at any moment."""
    rows = _all(using).values_list("id", "pid", "process_started")
    return [pk for pk, pid, since in rows if not _is_running(pid, since)]


def _is_running(pid: int, since: float) -> bool:
    try:
        process = psutil.Process(pid)
        # Counted from boot, so that setting the clock does not make it another process.
        is_same = abs(process.create_time() - psutil.boot_time() - since) < 2
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _all(using: str) -> QuerySet[tables.Lease]:
    return tables.Lease.objects.using(using)
