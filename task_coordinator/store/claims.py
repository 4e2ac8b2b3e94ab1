"""A claim on a job as its holder sees it, and how its attempt turned out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from task_coordinator.payloads import Encoded
from task_coordinator.registry import Handler
from task_coordinator.store import tables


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


class Tether:
    """What a handler's job can ask of, and tell, the worker that runs it."""

    def __init__(self, is_stopping: Callable[[], bool], on_progress: Callable[[], None]) -> None:
        self.is_stopping = is_stopping
        self.on_progress = on_progress
        #: Progress that is not saved yet, by job id and claim token.
        self.progress: dict[tuple[int, int], dict[str, Any]] = {}


class Claim:
    """The id and token are kept apart from the job, which the handler is free to change."""

    __slots__ = (
        "attempt", "cell", "claimed", "ended", "frees", "handler", "id", "job", "may_retry",
        "needed_by", "outcome", "overruns", "saved", "started", "stop", "timeout", "token",
    )  # fmt: skip

    def __init__(self, job: tables.Job, token: int, handler: Handler, claimed: float) -> None:
        values = job.__dict__
        self.job = job
        self.id: int = values["id"]
        self.token = token
        self.handler = handler
        self.attempt: int = values["attempt"]
        retries, timeout = values["retries"], values["timeout"]
        self.may_retry: bool = self.attempt <= (handler.retries if retries is None else retries)
        self.timeout: timedelta | None = handler.timeout if timeout is None else timeout or None
        #: Monotonic times: of the claim's reply, and of the handler's start and end.
        self.claimed = self.started = self.ended = claimed
        #: From when another job could start in this one's place, were its claim lost.
        is_replaceable = self.may_retry or values["serial_key"] or handler.concurrency
        self.needed_by = 0.0 if is_replaceable else float("inf")
        self.overruns = False
        #: The wake-ups that its end calls for: a limit has room, or a tick need wait no longer.
        self.frees: tuple[str, ...] = (handler.method,) if handler.concurrency else ()
        self.cell = -1
        #: Why the attempt is being stopped, as the outcome that it will have.
        self.stop: Outcome | None = None
        self.outcome = UNSTARTED
        #: Set when an atomic handler has committed the success itself.
        self.saved: Recorded | None = None
