"""Finds what keeps PostgreSQL from vacuuming the rows that jobs leave behind."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db import connections

from task_coordinator.db import clock
from task_coordinator.store.stats import scans

#: So many ended jobs leave enough dead rows to slow claims, however young the snapshot is.
HARMFUL_JOBS = 50_000
#: For a holder whose age is unknown: a replication slot, or a session of another role.
HARMFUL_TRANSACTIONS = 100_000
_BRIEF = timedelta(seconds=3)

_HOLDERS = """
    SELECT 'session', pid::text, application_name, xact_start,
            greatest(age(backend_xmin), age(backend_xid))
        FROM pg_stat_activity
        WHERE pid <> pg_backend_pid() AND (datname = current_database() OR datname IS NULL)
            AND COALESCE(backend_xmin, backend_xid) IS NOT NULL AND usename IS NOT NULL
            AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
    UNION ALL SELECT 'prepared', gid, '', prepared, age(transaction)
        FROM pg_prepared_xacts WHERE database = current_database()
    UNION ALL SELECT 'slot', slot_name::text, '', NULL, age(xmin)
        FROM pg_replication_slots WHERE xmin IS NOT NULL
    ORDER BY 5 DESC, 4"""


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
    if connections[using].vendor != "postgresql":
        return None
    busy_since = now - _BRIEF
    for kind, name, application, began, transactions in scans.query(using, _HOLDERS):
        age = began and now - clock.aware(began)
        is_harmful = transactions > HARMFUL_TRANSACTIONS if age is None else age > max_age
        if not is_harmful and began and clock.aware(began) < busy_since:
            busy_since = clock.aware(began)
            is_harmful = _succeeded_since(using, busy_since) >= HARMFUL_JOBS
        if is_harmful:
            return Holder(kind, name, application, age, transactions)
    return None


def _succeeded_since(using: str, since: datetime) -> int:
    methods = scans.methods(using, "succeeded")
    scan = scans.Scan(using, "succeeded", methods, since, total=HARMFUL_JOBS)
    return sum(scan.counts().values())
