"""A claim on a job as its holder sees it, and how its attempt turned out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from task_coordinator.config.registry import Handler
from task_coordinator.store import tables
from task_coordinator.values.durations import MICROSECOND
from task_coordinator.values.payloads import Encoded


@dataclass(frozen=True, slots=True)
class Outcome:
    kind: Literal["succeeded", "failed", "timed-out", "cancelled", "snoozed", "unstarted"]
    result: Encoded | None = None
    error: str = ""
    exception: BaseException | None = None
    #: When the job is due again. None makes a failure or a timeout final.
    delay: timedelta | None = None
    params: Encoded | None = None
    #: The handler may still be running, where nobody can stop it.
    abandoned: bool = False


SUCCEEDED = Outcome("succeeded")
UNSTARTED = Outcome("unstarted")


class Recorded(NamedTuple):
    total: int
    #: Whether a serial key or another job waits for one of the jobs.
    is_awaited: bool


NOTHING = Recorded(0, False)


#: The columns with which a claimed row begins. The first three are its place in the order.
ROW = ("rank", "run_at", "id", "attempt", "retries", "timeout", "serial_key", "tick", "original_id")


class AttemptContext:
    """What a handler's job can ask of, and tell, the worker that runs it."""

    def __init__(self, is_stopping: Callable[[], bool], on_progress: Callable[[], None]) -> None:
        self.is_stopping = is_stopping
        self.on_progress = on_progress
        #: Progress that is not saved yet, by job id and claim token.
        self.progress: dict[tuple[int, int], dict[str, Any]] = {}


class Claim:
    """The id and token are kept apart from the job, which the handler is free to change.

    The job is built when it is first needed: a thousand at once would not fit the CPU's cache.
    """

    __slots__ = (
        "_build",
        "_job",
        "_row",
        "attempt",
        "cell",
        "claimed",
        "ended",
        "frees",
        "handler",
        "id",
        "is_unusual",
        "may_retry",
        "outcome",
        "overruns",
        "replaceable_at",
        "saved",
        "started",
        "stop",
        "timeout",
        "token",
    )  # fmt: skip

    def __init__(
        self,
        row: Sequence[Any],
        build: Callable[[Sequence[Any]], tables.Job],
        token: int,
        handler: Handler,
        claimed: float,
    ) -> None:
        _, _, pk, attempt, retries, timeout, serial_key, tick, original = row[:9]
        self._row, self._build = row, build
        self._job: tables.Job | None = None
        self.id: int = pk
        self.token = token
        self.handler = handler
        self.attempt: int = attempt
        self.may_retry: bool = attempt <= (handler.retries if retries is None else retries)
        self.timeout = handler.timeout if timeout is None else as_duration(timeout) or None
        #: Whether it may take the place of another run, or have relations to load.
        self.is_unusual = attempt > 1 or bool(serial_key or tick or original)
        #: Monotonic times: of the claim's reply, and of the handler's start and end.
        self.claimed = self.started = self.ended = claimed
        #: From when another job could start in this one's place, were its claim lost.
        is_replaceable = self.may_retry or serial_key or handler.concurrency
        self.replaceable_at = 0.0 if is_replaceable else float("inf")
        self.overruns = False
        #: The wake-ups that its end calls for: a limit has room, or a tick need wait no longer.
        self.frees: tuple[str, ...] = (handler.method,) if handler.concurrency else ()
        self.cell = -1
        #: Why the attempt is being stopped, as the outcome that it will have.
        self.stop: Outcome | None = None
        self.outcome = UNSTARTED
        #: Set when an atomic handler has committed the success itself.
        self.saved: Recorded | None = None

    @classmethod
    def on(cls, job: tables.Job, token: int, handler: Handler, claimed: float) -> Claim:
        """For a job that is loaded already."""
        return cls([vars(job).get(name) for name in ROW], lambda _: job, token, handler, claimed)

    @property
    def job(self) -> tables.Job:
        if (job := self._job) is None:
            job = self._job = self._build(self._row)
        return job

    def drop_job(self) -> None:
        """Frees the job while it is still in the cache. If asked for again, it is as claimed."""
        self._job = None


def as_duration(value: timedelta | int | None) -> timedelta | None:
    """SQLite holds a duration as microseconds."""
    return value * MICROSECOND if isinstance(value, int) else value
