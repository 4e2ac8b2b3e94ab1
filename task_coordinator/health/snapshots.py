"""Finds what keeps PostgreSQL from vacuuming the rows that jobs leave behind."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta

from task_coordinator.db import database
from task_coordinator.store.stats import scans
from task_coordinator.values import instants
from task_coordinator.values.statuses import Status

#: So many ended jobs leave enough dead rows to slow claims, however young the snapshot is.
HARMFUL_JOBS = 50_000
#: For a holder whose age is unknown: a replication slot, or a session of another role.
HARMFUL_TRANSACTIONS = 100_000
_BRIEF = timedelta(seconds=3)


@dataclass(frozen=True)
class Holder:
    #: "session", "prepared" or "slot".
    kind: str
    name: str
    application: str
    age: timedelta | None
    transactions: int


def harmful_holder(using: str, now: datetime, max_age: timedelta) -> Holder | None:
    """The oldest snapshot that is past `max_age`, or that much work has piled up behind."""
    busy_since = now - _BRIEF
    for kind, name, application, began, transactions in database(using).snapshot_holders():
        age = now - instants.aware(began) if began else None
        is_harmful = transactions > HARMFUL_TRANSACTIONS if age is None else age > max_age
        if not is_harmful and began and instants.aware(began) < busy_since:
            busy_since = instants.aware(began)
            is_harmful = _succeeded_since(using, busy_since) >= HARMFUL_JOBS
        if is_harmful:
            return Holder(kind, name, application, age, transactions)
    return None


def _succeeded_since(using: str, since: datetime) -> int:
    methods = scans.methods(using, Status.SUCCEEDED)
    scan = scans.Scan(using, Status.SUCCEEDED, methods, since, total=HARMFUL_JOBS)
    return sum(scan.counts().values())
