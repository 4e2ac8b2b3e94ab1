"""A method's concurrency and rate limits, which hold exactly across the cluster.

A claim of a limited method is one transaction: lock the method's row, count what is in use, claim
what there is room for, and note the claims for the rate limit. One statement could not do that, as
its snapshot would be older than its lock.

The concurrency in use is the number of running jobs, so a crash leaks no place. For the rate limit,
claims are numbered, so two rows tell how many fall in a window, however long that is.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from task_coordinator.config.registry import Handler
from task_coordinator.db import batching, compat, database
from task_coordinator.models import RateUse
from task_coordinator.values import instants
from task_coordinator.values.durations import MICROSECOND
from task_coordinator.values.statuses import Status, sql_is

_LOCK = """INSERT INTO task_coordinator_limit (method) VALUES (:method)
    ON CONFLICT (method) DO UPDATE SET method = excluded.method RETURNING method"""
_USES = "task_coordinator_rateuse WHERE method = :method::varchar"
_LAST_NUMBER = f"SELECT last FROM {_USES} ORDER BY claimed_at DESC, last DESC LIMIT 1"
_USAGE = f"""SELECT statement_timestamp(),
        (SELECT count(*) FROM task_coordinator_job
            WHERE :has_concurrency AND {sql_is(Status.RUNNING)} AND method = :method::varchar),
        ({_LAST_NUMBER}) - oldest.number, oldest.claimed_at
    FROM (SELECT 1) AS one LEFT JOIN (
        SELECT last - size AS number, claimed_at FROM {_USES}
            AND claimed_at > statement_timestamp() + :window * interval '1 microsecond'
        ORDER BY claimed_at, last LIMIT 1) AS oldest ON true"""
# A row is never dated before an earlier one, even when the database's clock is put back.
_USE = f"""INSERT INTO task_coordinator_rateuse (method, claimed_at, size, last) VALUES (
        :method::varchar,
        COALESCE(
            (SELECT claimed_at FROM {_USES} AND claimed_at > :at ORDER BY claimed_at DESC LIMIT 1),
            :at),
        :size,
        COALESCE(({_LAST_NUMBER}), 0) + :size)
    RETURNING id"""


class Full(NamedTuple):
    """A limit has no more room."""

    #: Seconds until the rate limit has room. None if it is the concurrency limit that is full.
    retry_in: float | None


def room(using: str, handler: Handler, wanted: int) -> tuple[int, Full | None]:
    """How many jobs this transaction may claim and, if that is fewer than wanted, why."""
    db, rate = database(using), handler.rate_limit
    db.lock(_LOCK, method=handler.method)
    [(now, running, in_window, oldest)] = db.run(
        _USAGE,
        method=handler.method,
        has_concurrency=bool(handler.concurrency),
        window=-(rate.window // MICROSECOND) if rate else 0,
    )
    allowed, full = wanted, None
    if handler.concurrency and handler.concurrency - running < allowed:
        allowed, full = handler.concurrency - running, Full(None)
    if rate and (left := rate.count - (in_window or 0)) < allowed:
        has_room_at = instants.from_database(oldest or now) + rate.window
        allowed, full = left, Full((has_room_at - instants.from_database(now)).total_seconds())
    return max(allowed, 0), full


def use(using: str, handler: Handler, claimed_at: Sequence[datetime | None]) -> None:
    """Notes the claims of one statement."""
    if handler.rate_limit and claimed_at and claimed_at[0]:
        at = instants.aware(claimed_at[0])
        database(using).run(_USE, method=handler.method, at=at, size=len(claimed_at))


def prune_uses(using: str, handler: Handler, now: datetime) -> int:
    if not handler.rate_limit:
        return 0
    uses = RateUse.objects.using(using)
    old = uses.filter(method=handler.method, claimed_at__lt=now - 2 * handler.rate_limit.window)
    ids = [*old.order_by("claimed_at", "last").values_list("id", flat=True)[: batching.ROWS]]
    return compat.erase(uses.filter(id__in=ids)) if ids else 0
