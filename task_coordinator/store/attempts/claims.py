"""A claim on a job as its holder sees it, and how its attempt turned out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum
from math import inf
from typing import Any

from task_coordinator.config.registry import Handler
from task_coordinator.db.base import Updated
from task_coordinator.models import Job
from task_coordinator.store.attempts import exclusions
from task_coordinator.values.durations import MICROSECOND
from task_coordinator.values.payloads import Encoded
from task_coordinator.values.statuses import Status


class Kind(StrEnum):
    SUCCEEDED = Status.SUCCEEDED.value
    FAILED = Status.FAILED.value
    TIMED_OUT = Status.TIMED_OUT.value
    CANCELLED = Status.CANCELLED.value
    SNOOZED = "snoozed"
    UNSTARTED = "unstarted"


@dataclass(frozen=True, slots=True)
class Outcome:
    kind: Kind
    result: Encoded | None = None
    error: str = ""
    exception: BaseException | None = None
    #: When the job is due again. None makes a failure or a timeout final.
    delay: timedelta | None = None
    params: Encoded | None = None
    #: The handler may still be running, where nobody can stop it.
    abandoned: bool = False


PLAIN_SUCCESS = Outcome(Kind.SUCCEEDED)
UNSTARTED = Outcome(Kind.UNSTARTED)

#: The columns with which a claimed row begins. The first three are its position in the index.
ROW = (
    *("rank", "run_at", "id", "attempt", "retries", "timeout"),
    *("serial_key", "interval_lock_id", "original_id"),
)


class Claim:
    """It is one object for its whole life, as a worker makes up to 80,000 of them a second.

    The id and token are kept apart from the job, which the handler is free to change. The job is
    built when it is first needed, as a claim that is handed back never needs it.
    """

    __slots__ = (
        "_build", "_job", "_row", "attempt", "cell", "claimed", "committed", "ended", "exclusions",
        "handler", "id", "may_retry", "needs_lookups", "outcome", "overruns", "replaceable_at",
        "started", "stop", "timeout", "token",
    )  # fmt: skip

    def __init__(
        self,
        row: Sequence[Any],
        build: Callable[[Sequence[Any]], Job],
        token: int,
        handler: Handler,
        claimed: float,
    ) -> None:
        _, _, pk, attempt, retries, timeout, serial_key, schedule, original = row[: len(ROW)]
        self._row, self._build = row, build
        self._job: Job | None = None

        # Set by the claim.
        self.id: int = pk
        self.token = token
        self.handler = handler
        self.attempt: int = attempt
        self.may_retry: bool = attempt <= (handler.retries if retries is None else retries)
        self.timeout = handler.timeout if timeout is None else as_duration(timeout) or None
        self.exclusions = exclusions.of(handler, serial_key, schedule)
        #: Whether it may take another run's place, or has relations to load.
        self.needs_lookups = bool(attempt > 1 or self.exclusions or original)
        #: From when another run could start in this one's place, were its claim lost.
        self.replaceable_at = 0.0 if self.may_retry else inf
        #: Whether it takes the place of a run that nobody could stop.
        self.overruns = False

        # Set by the slot that runs it. The times are monotonic.
        self.claimed = self.started = self.ended = claimed
        #: Where the worker's shared state says that it has started. None until it has.
        self.cell: int | None = None
        #: Why the attempt is being stopped, as the outcome that it will have.
        self.stop: Outcome | None = None
        self.outcome = UNSTARTED
        #: Set when an atomic handler has committed the success itself.
        self.committed: Updated | None = None

    @classmethod
    def on(cls, job: Job, token: int, handler: Handler, claimed: float) -> Claim:
        """For a job that is loaded already."""
        return cls([vars(job).get(name) for name in ROW], lambda _: job, token, handler, claimed)

    @property
    def job(self) -> Job:
        if (job := self._job) is None:
            job = self._job = self._build(self._row)
        return job

    @property
    def seconds_until_start(self) -> float:
        """From the claim, which set `started_at`. Only a retryable job can have been prefetched."""
        return self.started - self.claimed if self.may_retry else 0


def as_duration(value: timedelta | int | None) -> timedelta | None:
    """SQLite holds a duration as microseconds."""
    return value * MICROSECOND if isinstance(value, int) else value


def topics_freed_by(claims: Iterable[Claim]) -> set[str]:
    """The wake-ups for whoever waits for these jobs to end."""
    return {e.topic for claim in claims for e in claim.exclusions if e.topic}
