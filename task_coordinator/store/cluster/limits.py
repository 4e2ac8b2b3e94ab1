"""What holds a method back across the cluster: a pause, its concurrency and its rate limit."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from functools import cache

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from task_coordinator.config.registry import Handler
from task_coordinator.db import batching, clock, sql
from task_coordinator.store import tables, wakeups
from task_coordinator.store.attempts.claims import Claim
from task_coordinator.store.waiting import due
from task_coordinator.values.durations import MICROSECOND

_USES = "task_coordinator_rateuse"
_LOCK = """INSERT INTO task_coordinator_limit (method) VALUES (%(method)s)
    ON CONFLICT (method) DO UPDATE SET method = excluded.method RETURNING method"""
# Claims are numbered, so two rows tell how many fall in a window, however long it is.
_LATEST = f"""SELECT last FROM {_USES} WHERE method = CAST(%(method)s AS varchar)
    ORDER BY claimed_at DESC, last DESC LIMIT 1"""
# They stay in the order of their numbers when the database's clock is put back.
_LATER = f"""SELECT claimed_at FROM {_USES} WHERE method = CAST(%(method)s AS varchar)
    AND claimed_at > %(at)s ORDER BY claimed_at DESC LIMIT 1"""
_USE = f"""INSERT INTO {_USES} (method, claimed_at, size, last)
    VALUES (%(method)s, COALESCE(({_LATER}), %(at)s), %(size)s, COALESCE(({_LATEST}), 0) + %(size)s)
    RETURNING id"""


def pause(using: str, method: str) -> None:
    paused = tables.Pause(method=method, created_at=clock.now(using))
    tables.Pause.objects.using(using).bulk_create([paused], ignore_conflicts=True)


def resume(using: str, method: str) -> bool:
    """Tells whether it was paused."""
    deleted, _ = tables.Pause.objects.using(using).filter(method=method).delete()
    if deleted:
        wakeups.send(connections[using], method)
    return bool(deleted)


def room(
    connection: BaseDatabaseWrapper, handler: Handler, wanted: int
) -> tuple[int, float | None]:
    """How many jobs may be claimed in this transaction and, if fewer than wanted, when more may."""
    if not handler.is_limited:
        return wanted, None
    # One statement cannot hold a limit: its snapshot would be older than its lock.
    # SQLite's transaction is the lock. A write there would wake every processor to ask again.
    if connection.vendor == "postgresql":
        sql.run(connection, _LOCK, {"method": handler.method})
    rate = handler.rate_limit
    statement = _usage_sql(sql.dialect(connection), bool(handler.concurrency))
    params = {"method": handler.method, "window": -(rate.window // MICROSECOND) if rate else 0}
    [(now, running, latest, before, oldest)] = sql.run(connection, statement, params)
    allowed, retry_in = wanted, None
    if handler.concurrency and handler.concurrency - running < allowed:
        # Whoever ends one of the running jobs sends a wake-up.
        allowed, retry_in = handler.concurrency - running, float("inf")
    if rate and (left := rate.count - (latest - before if oldest else 0)) < allowed:
        start = clock.from_database(oldest or now)
        allowed, retry_in = left, (start + rate.window - clock.from_database(now)).total_seconds()
    return max(allowed, 0), retry_in


def use(connection: BaseDatabaseWrapper, handler: Handler, claims: Sequence[Claim]) -> None:
    if handler.rate_limit and claims and (claimed_at := claims[0].job.started_at):
        at = clock.for_database(claimed_at, connection)
        sql.run(connection, _USE, {"method": handler.method, "at": at, "size": len(claims)})


def prune_uses(using: str, handler: Handler, now: datetime) -> int:
    if not handler.rate_limit:
        return 0
    uses = tables.RateUse.objects.using(using)
    old = uses.filter(method=handler.method, claimed_at__lt=now - 2 * handler.rate_limit.window)
    oldest = old.order_by("claimed_at", "last").values_list("id", flat=True)[: batching.ROWS]
    return due.erase(uses.filter(id__in=ids)) if (ids := list(oldest)) else 0


@cache
def _usage_sql(dialect: sql.Dialect, count_running: bool) -> str:
    running = f"""(SELECT count(*) FROM {tables.JOB}
        WHERE status = 'running' AND NOT (status = 'ready') AND method = %(method)s)"""
    # The cast makes SQLite return the text that it holds.
    claimed_at = "CAST(claimed_at AS text)" if dialect is sql.SQLITE else "claimed_at"
    return f"""SELECT {dialect.now}, {running if count_running else 0}, ({_LATEST}), oldest.*
        FROM (SELECT 1) AS one LEFT JOIN (
            SELECT last - size, {claimed_at} FROM {_USES}
            WHERE method = %(method)s AND claimed_at > {dialect.later(dialect.now, "%(window)s")}
            ORDER BY claimed_at, last LIMIT 1) AS oldest ON true"""
