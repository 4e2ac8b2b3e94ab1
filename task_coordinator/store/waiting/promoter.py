"""The one promoter: it finds out what waiting jobs need, in one statement, and sees to it."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from functools import cache, partial
from typing import NamedTuple

from django.db import IntegrityError, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from task_coordinator.db import clock, sql
from task_coordinator.store import tables
from task_coordinator.store.waiting import backlogs, dependencies, due, turns
from task_coordinator.values.statuses import FINAL

_HAS_MARKS = (
    f"(SELECT id FROM {tables.JOB} WHERE {tables.TO_REVIEW} ORDER BY id LIMIT 1) IS NOT NULL"
)
_HAS_CHECKS = """(
    SELECT id FROM task_coordinator_dependency WHERE state = 'check' ORDER BY id LIMIT 1
) IS NOT NULL"""


@dataclass(frozen=True)
class Outlook:
    now: datetime
    next_due: datetime | None
    next_expiry: datetime | None
    #: Whether a job has joined a line, or has ended while a key or another job waits for it.
    has_marks: bool
    has_checks: bool

    @property
    def seconds_until_next_time(self) -> float:
        waits = [(at - self.now).total_seconds() for at in (self.next_due, self.next_expiry) if at]
        return min(waits, default=float("inf"))

    @property
    def seconds_until_work(self) -> float:
        return 0 if self.has_marks or self.has_checks else self.seconds_until_next_time


def look(using: str, after: datetime = clock.EVER) -> Outlook:
    """Times up to `after` are passed over."""
    connection = connections[using]
    params = {"after": clock.for_database(after, connection)}
    [(now, due, expiry, *found)] = sql.run(connection, _look_sql(sql.dialect(connection)), params)
    due, expiry = (value and clock.from_database(value) for value in (due, expiry))
    return Outlook(clock.from_database(now), due, expiry, *map(bool, found))


class _Due(NamedTuple):
    id: int
    method: str


class _Mark(NamedTuple):
    id: int
    method: str
    status: str
    serial_key: str
    turn: str | None
    awaited: bool


class Promoter:
    def __init__(self, using: str) -> None:
        self._using = using
        dialect = sql.dialect(connections[using])
        self._due = backlogs.Reader(_due(dialect))
        self._marks = backlogs.Reader(_MARKS)
        self._checks = backlogs.Reader(dependencies.TO_CHECK)
        self._has_released = False

    def advance(self, outlook: Outlook) -> bool:
        """Does a batch of each kind of work that is due, and tells whether any could be done."""
        using, done = self._using, 0
        if outlook.next_expiry and outlook.next_expiry <= outlook.now:
            done += due.expire(using)
        if outlook.next_due and outlook.next_due <= outlook.now:
            with sql.writing(using) as connection:
                done += self._due.settle_batch(connection, self._promote)
        reviewed = self._review_marks() if outlook.has_marks else 0
        if outlook.has_checks or self._has_released:
            with sql.writing(using) as connection:
                done += self._checks.settle_batch(connection, partial(dependencies.check, using))
            self._has_released = False
        return done + reviewed > 0

    def _promote(self, jobs: list[_Due]) -> int:
        return len(due.promote(self._using, [job.id for job in jobs]))

    def _review_marks(self) -> int:
        try:
            with sql.writing(self._using) as connection:
                return self._marks.settle_batch(connection, partial(self._review, connection))
        except IntegrityError:
            return 0  # Another promoter gave out a turn first. The marks remain.

    def _review(self, connection: BaseDatabaseWrapper, marks: list[_Mark]) -> int:
        keys = {mark.id: mark.serial_key for mark in marks if mark.turn in turns.MARKS}
        parents = {mark.id: mark.status for mark in marks if mark.awaited and mark.status in FINAL}
        released = dependencies.release(connection, parents)
        self._has_released |= released > 0
        return turns.review(connection, keys) + released


def is_drained(using: str, methods: Collection[str], processor: int) -> bool:
    """Whether no job of the methods is due, and none runs in the processor, in one snapshot."""
    connection = connections[using]
    dialect = sql.dialect(connection)
    jobs = f"EXISTS (SELECT 1 FROM {tables.JOB} WHERE"
    statement = f"""SELECT {_HAS_MARKS} OR {_HAS_CHECKS} OR {jobs} {_is_ready(dialect)})
        OR {jobs} status = 'scheduled' AND run_at <= {dialect.now})
        OR {jobs} status = 'running' AND NOT (status = 'ready') AND processor = %(processor)s)"""
    params = {"methods": sql.array(connection, [*methods]), "processor": processor}
    return not sql.run(connection, statement, params)[0][0]


def has_unlocked_ready_job(using: str, methods: Collection[str]) -> bool:
    connection = connections[using]
    dialect = sql.dialect(connection)
    statement = f"""SELECT id FROM {tables.JOB} WHERE {_is_ready(dialect)}
        LIMIT 1 {dialect.skip_locked}"""
    return bool(sql.run(connection, statement, {"methods": sql.array(connection, [*methods])}))


def _is_ready(dialect: sql.Dialect) -> str:
    served = f"""SELECT value FROM {dialect.each("methods", "text")}
        WHERE value NOT IN (SELECT method FROM task_coordinator_pause)"""
    return f"status = 'ready' AND method {dialect.one_of(served)}"


def _due(dialect: sql.Dialect) -> backlogs.Backlog[_Due]:
    return backlogs.Backlog(
        tables.JOB,
        _Due,
        condition="status = 'scheduled'",
        plain_order="run_at",
        lead="status",
        lead_values=backlogs.one_of("scheduled"),
        order="run_at",
        is_due=f"run_at <= {dialect.now}",
    )


_MARKS = backlogs.Backlog(
    tables.JOB,
    _Mark,
    condition=tables.TO_REVIEW,
    plain_order="id",
    lead="status",
    lead_values=backlogs.one_of("blocked", *FINAL),
    order="run_at",
    can_be_held_up=True,
)


@cache
def _look_sql(dialect: sql.Dialect) -> str:
    return f"""SELECT {dialect.now},
        (SELECT run_at FROM {tables.JOB} WHERE status = 'scheduled' AND run_at > %(after)s
            ORDER BY run_at LIMIT 1),
        (SELECT expires_at FROM {tables.JOB} WHERE {due.EXPIRING} AND expires_at > %(after)s
            ORDER BY expires_at LIMIT 1),
        {_HAS_MARKS}, {_HAS_CHECKS}"""
