"""The one promoter: it finds out what waiting jobs need, in one statement, and sees to it."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from functools import cache

from django.db import IntegrityError, connections

from task_coordinator.store import batching, clock, dependencies, sql, tables, turns, waiting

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
    def seconds_until_work(self) -> float:
        has_reviews = self.has_marks or self.has_checks
        times = [self.next_due, self.next_expiry, self.now if has_reviews else None]
        waits = [(instant - self.now).total_seconds() for instant in times if instant]
        return min(waits, default=float("inf"))


def look(using: str) -> Outlook:
    connection = connections[using]
    [(now, due, expiry, *found)] = sql.run(connection, _look_sql(sql.dialect(connection)), {})
    due, expiry = (value and clock.from_database(value) for value in (due, expiry))
    return Outlook(clock.from_database(now), due, expiry, *map(bool, found))


def advance(using: str, outlook: Outlook) -> bool:
    """Does a batch of each kind of work that is due, and tells whether any could be done."""
    done = 0
    if outlook.next_expiry and outlook.next_expiry <= outlook.now:
        done += waiting.expire(using)
    if outlook.next_due and outlook.next_due <= outlook.now:
        done += len(waiting.promote(using))
    has_checks = outlook.has_checks
    if outlook.has_marks:
        try:
            passed, released = _review_marks(using)
        except IntegrityError:
            passed = released = 0  # Another promoter gave out a turn first. The marks remain.
        done += passed + released
        has_checks |= released > 0
    if has_checks:
        done += dependencies.check(using)
    return done > 0


def is_drained(using: str, methods: Collection[str], processor: int) -> bool:
    """Whether no job of the methods is due, and none runs in the processor, in one snapshot."""
    connection = connections[using]
    dialect = sql.dialect(connection)
    served = f"""SELECT value FROM {dialect.each("methods", "text")}
        WHERE value NOT IN (SELECT method FROM task_coordinator_pause)"""
    jobs = f"EXISTS (SELECT 1 FROM {tables.JOB} WHERE"
    statement = f"""SELECT {_HAS_MARKS} OR {_HAS_CHECKS}
        OR {jobs} status = 'ready' AND method {dialect.one_of(served)})
        OR {jobs} status = 'scheduled' AND run_at <= {dialect.now})
        OR {jobs} status = 'running' AND NOT (status = 'ready') AND processor = %(processor)s)"""
    params = {"methods": sql.array(connection, [*methods]), "processor": processor}
    return not sql.run(connection, statement, params)[0][0]


def _review_marks(using: str) -> tuple[int, int]:
    """Counts what a batch of marked jobs changed for serial keys, and for dependencies."""
    after = 0
    while True:
        with sql.writing(using) as connection:
            rows = sql.run(connection, _marked_sql(sql.dialect(connection)), {"after": after})
            keys = {pk: key for pk, key, turn, _ in rows if turn in turns.MARKS}
            passed = turns.review(connection, keys)
            released = dependencies.release(connection, [pk for pk, *_, ended in rows if ended])
        if passed or released or len(rows) < batching.ROWS:
            return passed, released
        after = rows[-1][0]  # What a caller's open transaction holds up must not hold up the rest.


@cache
def _marked_sql(dialect: sql.Dialect) -> str:
    return f"""SELECT id, serial_key, turn, awaited AND finished_at IS NOT NULL FROM {tables.JOB}
        WHERE ({tables.TO_REVIEW}) AND id > CAST(%(after)s AS bigint)
        ORDER BY id LIMIT %(batch)s {dialect.skip_locked}"""


@cache
def _look_sql(dialect: sql.Dialect) -> str:
    return f"""SELECT {dialect.now},
        (SELECT run_at FROM {tables.JOB} WHERE status = 'scheduled' ORDER BY run_at LIMIT 1),
        (SELECT expires_at FROM {tables.JOB} WHERE {waiting.EXPIRING}
            ORDER BY expires_at LIMIT 1),
        {_HAS_MARKS}, {_HAS_CHECKS}"""
