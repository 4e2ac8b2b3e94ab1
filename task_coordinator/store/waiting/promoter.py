"""The one promoter: it finds out what waiting jobs need, in one statement, and sees to it."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import NamedTuple

from django.db import Error

from task_coordinator.db import database
from task_coordinator.store import transitions
from task_coordinator.store.refusals import Settler
from task_coordinator.store.waiting import backlogs, cancelling, dependencies, turns
from task_coordinator.values import instants
from task_coordinator.values.statuses import FINAL, Need, Status, Turn, sql_is

#: A job has joined a line, or has ended while a key or another job waits for it.
_IS_MARKED = f"""turn = '{Turn.ASKING}'
    OR (finished_at IS NOT NULL AND (turn = '{Turn.HELD}' OR awaited))"""
_HAS_MARKS = (
    f"(SELECT id FROM task_coordinator_job WHERE {_IS_MARKED} ORDER BY id LIMIT 1) IS NOT NULL"
)
_HAS_CHECKS = f"""(SELECT id FROM task_coordinator_dependency WHERE state = '{Need.CHECK}'
    ORDER BY id LIMIT 1) IS NOT NULL"""
_READY_AND_SERVED = f"""task_coordinator_job WHERE status = '{Status.READY}' AND method = ANY(ARRAY(
    SELECT value FROM unnest(:methods::text[]) AS served(value)
    WHERE value NOT IN (SELECT method FROM task_coordinator_pause)))"""

_LOOK = f"""SELECT statement_timestamp(),
    (SELECT run_at FROM task_coordinator_job
        WHERE status = '{Status.SCHEDULED}' AND run_at > :after ORDER BY run_at LIMIT 1),
    (SELECT expires_at FROM task_coordinator_job
        WHERE {cancelling.CAN_EXPIRE} AND expires_at > :after ORDER BY expires_at LIMIT 1),
    {_HAS_MARKS}, {_HAS_CHECKS}"""
_HAS_WORK = f"""SELECT {_HAS_MARKS} OR {_HAS_CHECKS}
    OR EXISTS (SELECT 1 FROM {_READY_AND_SERVED})
    OR EXISTS (SELECT 1 FROM task_coordinator_job
        WHERE status = '{Status.SCHEDULED}' AND run_at <= statement_timestamp())
    OR EXISTS (SELECT 1 FROM task_coordinator_job
        WHERE {sql_is(Status.RUNNING)} AND processor = :processor)"""
_LOCK_EXPIRED = f"""SELECT id, method FROM task_coordinator_job
    WHERE {cancelling.CAN_EXPIRE} AND expires_at <= statement_timestamp()
    ORDER BY expires_at LIMIT :batch FOR NO KEY UPDATE SKIP LOCKED"""
_FIND_UNLOCKED = f"SELECT id FROM {_READY_AND_SERVED} LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED"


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


_DUE = backlogs.Backlog(
    "task_coordinator_job",
    _Due,
    condition=f"status = '{Status.SCHEDULED}'",
    plain_order="run_at",
    lead="status",
    lead_values=backlogs.one_of(Status.SCHEDULED),
    order="run_at",
    is_due="run_at <= statement_timestamp()",
)
_MARKS = backlogs.Backlog(
    "task_coordinator_job",
    _Mark,
    condition=_IS_MARKED,
    plain_order="id",
    lead="status",
    lead_values=backlogs.one_of(Status.BLOCKED, *FINAL),
    order="run_at",
    can_be_held_up=True,
)


@dataclass(frozen=True)
class PendingWork:
    now: datetime
    next_due: datetime | None
    next_expiry: datetime | None
    has_marks: bool
    has_checks: bool

    @property
    def seconds_until_next_time(self) -> float:
        waits = [(at - self.now).total_seconds() for at in (self.next_due, self.next_expiry) if at]
        return min(waits, default=float("inf"))

    @property
    def seconds_until_work(self) -> float:
        return 0 if self.has_marks or self.has_checks else self.seconds_until_next_time


def look(using: str, after: datetime = instants.EARLIEST) -> PendingWork:
    """Times up to `after` are passed over."""
    [(now, due, expiry, has_marks, has_checks)] = database(using).run(_LOOK, after=after)
    due, expiry = (value and instants.from_database(value) for value in (due, expiry))
    return PendingWork(instants.from_database(now), due, expiry, bool(has_marks), bool(has_checks))


class Promoter:
    def __init__(self, using: str) -> None:
        self._using = using
        self._due = backlogs.Reader(using, _DUE)
        self._marks = backlogs.Reader(using, _MARKS)
        self._checks = backlogs.Reader(using, dependencies.TO_CHECK)
        self._expiry = Settler(using)
        self._has_released = False

    @property
    def refusal(self) -> Error | None:
        """Why a job could not be moved on in the last batch of its kind, if one could not."""
        readers = (self._due, self._marks, self._checks)
        settlers = (self._expiry, *(reader.settler for reader in readers))
        return next((settler.refusal for settler in settlers if settler.refusal), None)

    def advance(self, work: PendingWork) -> bool:
        """Does a batch of each kind of work that is due, and tells whether any could be done."""
        done, self._has_released = 0, False
        if work.next_expiry and work.next_expiry <= work.now:
            done += self._expiry.run(self._expire)
        if work.next_due and work.next_due <= work.now:
            done += self._due.settle_batch(self._promote)
        if work.has_marks:
            done += self._marks.settle_batch(self._review)
        if work.has_checks or self._has_released:
            done += self._checks.settle_batch(partial(dependencies.check, self._using))
        return done > 0

    def _expire(self) -> int:
        def cancel(jobs: list[_Due]) -> int:
            return len(cancelling.cancel(self._using, [job.id for job in jobs], cancelling.EXPIRED))

        expired = [*map(_Due._make, database(self._using).run(_LOCK_EXPIRED))]
        return self._expiry.settle(expired, cancel)

    def _promote(self, jobs: list[_Due]) -> int:
        return len(transitions.PROMOTE.apply(self._using, [job.id for job in jobs]))

    def _review(self, marks: list[_Mark]) -> int:
        ended = {mark.id: mark for mark in marks if mark.status in FINAL}
        parents = {pk: mark.status for pk, mark in ended.items() if mark.awaited}
        released = dependencies.release(self._using, parents)
        self._has_released |= released > 0
        keys = {mark.id: mark.serial_key for mark in marks if mark.turn in turns.MARKS}
        return released + turns.review(self._using, keys, ended)


def is_drained(using: str, methods: Collection[str], processor: int) -> bool:
    """Whether no job of the methods is due, and none runs in the processor, in one snapshot."""
    [(has_work,)] = database(using).run(_HAS_WORK, methods=[*methods], processor=processor)
    return not has_work


def has_unlocked_ready_job(using: str, methods: Collection[str]) -> bool:
    return bool(database(using).run(_FIND_UNLOCKED, methods=[*methods]))
