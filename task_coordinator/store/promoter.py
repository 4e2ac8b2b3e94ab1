"""The one promoter: it finds out what waiting jobs need, in one statement, and sees to it."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from functools import cache

from django.db import connections

from task_coordinator.store import clock, dependencies, sql, tables, turns, waiting

_EXPIRING = "expires_at IS NOT NULL AND status IN ('scheduled', 'blocked', 'ready')"
_HAS_REVIEWS = f"""EXISTS (SELECT 1 FROM {tables.JOB} WHERE {tables.TO_REVIEW})
    OR EXISTS (SELECT 1 FROM task_coordinator_dependency WHERE state = 'check')"""


@dataclass(frozen=True)
class Outlook:
    now: datetime
    next_due: datetime | None
    next_expiry: datetime | None
    has_reviews: bool

    @property
    def seconds_until_work(self) -> float:
        times = [self.next_due, self.next_expiry, self.now if self.has_reviews else None]
        waits = [(instant - self.now).total_seconds() for instant in times if instant]
        return min(waits, default=float("inf"))


def look(using: str) -> Outlook:
    connection = connections[using]
    [(now, due, expiry, reviews)] = sql.run(connection, _look_sql(sql.dialect(connection)), {})
    due, expiry = (value and clock.from_database(value) for value in (due, expiry))
    return Outlook(clock.from_database(now), due, expiry, bool(reviews))


def advance(using: str, outlook: Outlook) -> bool:
    """Does a batch of each kind of work that is due, and tells whether any could be done."""
    done = 0
    if outlook.next_expiry and outlook.next_expiry <= outlook.now:
        done += waiting.expire(using)
    if outlook.next_due and outlook.next_due <= outlook.now:
        done += len(waiting.promote(using))
    if outlook.has_reviews:
        done += turns.review(using) + dependencies.review(using)
    return done > 0


def is_drained(using: str, methods: Collection[str], processor: int) -> bool:
    """Whether no job of the methods is due, and none runs in the processor, in one snapshot."""
    connection = connections[using]
    dialect = sql.dialect(connection)
    served = f"""SELECT value FROM {dialect.each("methods", "text")}
        WHERE value NOT IN (SELECT method FROM task_coordinator_pause)"""
    jobs = f"EXISTS (SELECT 1 FROM {tables.JOB} WHERE"
    statement = f"""SELECT {_HAS_REVIEWS}
        OR {jobs} status = 'ready' AND method {dialect.one_of(served)})
        OR {jobs} status = 'scheduled' AND run_at <= {dialect.now})
        OR {jobs} status = 'running' AND NOT (status = 'ready') AND processor = %(processor)s)"""
    params = {"methods": sql.array(connection, [*methods]), "processor": processor}
    return not sql.run(connection, statement, params)[0][0]


@cache
def _look_sql(dialect: sql.Dialect) -> str:
    return f"""SELECT {dialect.now},
        (SELECT run_at FROM {tables.JOB} WHERE status = 'scheduled' ORDER BY run_at LIMIT 1),
        (SELECT expires_at FROM {tables.JOB} WHERE {_EXPIRING} ORDER BY expires_at LIMIT 1),
        {_HAS_REVIEWS}"""
