"""A processor's sign of life. Once its lease has ended, others recover its jobs."""

from __future__ import annotations

import os
import secrets
import socket
from dataclasses import dataclass, field
from datetime import timedelta

from django.db.models import Exists, OuterRef, Q, QuerySet

from task_coordinator.db import database
from task_coordinator.models import Lease
from task_coordinator.store import querysets
from task_coordinator.values import processes
from task_coordinator.values.durations import MICROSECOND
from task_coordinator.values.statuses import Status

# It is one statement, as a connection that is lost inside a transaction would keep the row locked.
_RENEW = """UPDATE task_coordinator_lease SET heartbeat_at = statement_timestamp(),
        expires_at = statement_timestamp() + :duration * interval '1 microsecond'
    WHERE id = :id RETURNING id"""


@dataclass(frozen=True)
class Profile:
    """What a processor tells the cluster about itself."""

    methods: list[str]
    schedules: list[str]
    slots: int
    id: int = field(default_factory=lambda: secrets.randbits(52))


def renew(using: str, profile: Profile, duration: timedelta) -> bool:
    """Tells whether the row had to be added."""
    db = database(using)
    if db.run(_RENEW, id=profile.id, duration=duration // MICROSECOND):
        return False
    now = db.now()
    row = Lease(**vars(profile), started_at=now, heartbeat_at=now, expires_at=now + duration)
    row.host, row.pid = socket.gethostname(), os.getpid()
    row.process_started = processes.start_time(row.pid)
    _all(using).bulk_create([row], ignore_conflicts=True)
    return True


def save_faults(using: str, processor: int, faults: list[str]) -> None:
    _all(using).filter(id=processor).update(faults=faults)


def give_back(using: str, processor: int) -> None:
    _all(using).filter(id=processor).delete()


def live(using: str) -> QuerySet[Lease]:
    return _all(using).exclude(_has_ended(using))


def any_ended(using: str) -> bool:
    return _all(using).filter(_has_ended(using)).exists()


def forget_ended(using: str) -> None:
    """Deletes the leases of dead processors, once all their jobs are recovered."""
    running = querysets.jobs_by_status(using, Status.RUNNING).filter(processor=OuterRef("id"))
    dead = _all(using).filter(_has_ended(using), ~Exists(running))
    if dead.exists():
        with database(using).transaction():
            # Lock them first, so that a lease which is renewed at this moment stays.
            ids = [*dead.select_for_update(skip_locked=True).values_list("id", flat=True)]
            _all(using).filter(id__in=ids).delete()


def _has_ended(using: str) -> Q:
    return database(using).lease_has_ended(_all(using))


def _all(using: str) -> QuerySet[Lease]:
    return Lease.objects.using(using)
