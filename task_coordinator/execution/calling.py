"""Calls a handler, in such a way that another thread can stop it at any point."""

from __future__ import annotations

import asyncio
import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from django.db import transaction

from task_coordinator import signals
from task_coordinator.config.conf import conf
from task_coordinator.db import database
from task_coordinator.exceptions import Interrupted
from task_coordinator.execution import outcomes
from task_coordinator.store.attempts import isolation, overruns, successes
from task_coordinator.store.attempts.claims import PLAIN_SUCCESS, Claim, Kind, Outcome

logger = logging.getLogger("task_coordinator")

_LOST = Outcome(Kind.FAILED, error="The claim was lost, so the handler's writes were rolled back.")


class Guard:
    """Tells whoever stops an attempt whether, and where, its handler can be interrupted.

    The stopper holds `lock` while it sets the claim's `stop` and, if `armed` is that claim,
    interrupts it once. An interruption therefore always lands inside `run` or `arun`.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.armed: Claim | None = None
        #: While the handler is a coroutine: the task to cancel, in place of the thread.
        self.task: asyncio.Task[Any] | None = None

    def disarm(self, claim: Claim) -> None:
        self.armed = None
        if claim.stop is not None:
            with self.lock:
                _receive_pending_interruption()


def run(claim: Claim, guard: Guard) -> None:
    """Gives the claim its outcome. An async handler is run to its end on a loop of its own."""
    value = exception = None
    try:
        try:
            guard.armed = claim
            if claim.stop is not None:
                raise Interrupted
            if claim.overruns:
                _warn_of_overrun(claim)
            if signals.job_started.receivers:
                signals.send(signals.job_started, claim.job)
            value = (_call_atomically if claim.handler.atomic else _call)(claim, guard)
        finally:
            guard.disarm(claim)
    except BaseException as error:
        guard.armed, exception = None, error
    _finish(claim, value, exception)


async def arun(claim: Claim, guard: Guard) -> None:
    """As `run`, in a task of the attempt's own."""
    value = exception = None
    try:
        guard.task, guard.armed = asyncio.current_task(), claim
        if claim.stop is not None:
            raise asyncio.CancelledError
        if claim.overruns:
            await sync_to_async(_warn_of_overrun)(claim)
        if signals.job_started.receivers:
            await signals.asend(signals.job_started, claim.job)
        if not (middleware := conf().middleware):
            value = await claim.handler.handle(claim.job)
        else:
            async with AsyncExitStack() as stack:
                for manager in (wrap(claim.job) for wrap in middleware):
                    if hasattr(manager, "__aenter__"):
                        await stack.enter_async_context(manager)
                    else:
                        stack.enter_context(manager)
                value = await claim.handler.handle(claim.job)
    except BaseException as error:
        exception = error
    guard.armed = guard.task = None
    if exception is None and claim.stop is None and not callable(claim.handler.backoff):
        _finish(claim, value, None)
    else:  # A backoff may use the ORM, which Django forbids on the event loop.
        await off_the_loop(_finish, claim, value, exception)


async def off_the_loop(function: Callable[..., None], *args: object) -> None:
    """Calls it on the slot's thread, to its end: a handler can leave its own task cancelled."""
    call = asyncio.ensure_future(sync_to_async(function)(*args))
    while not call.done():
        with suppress(asyncio.CancelledError):
            await asyncio.shield(call)
    call.result()


def _finish(claim: Claim, value: object, exception: BaseException | None) -> None:
    if claim.committed is not None:
        if exception is not None:
            logger.error(
                "%s succeeded, then an on_commit hook raised", claim.job, exc_info=exception
            )
        return
    claim.ended = time.monotonic()
    if claim.stop is not None:
        outcomes.conclude(claim, outcomes.of_stop(claim.stop, exception))
    elif exception is not None:
        outcomes.conclude(claim, outcomes.of_exception(exception))
    elif value is None:
        claim.outcome = PLAIN_SUCCESS
    else:
        outcomes.conclude(claim, outcomes.of_return(value))


def _call(claim: Claim, guard: Guard) -> object:
    if not (middleware := conf().middleware):
        value = claim.handler.handle(claim.job)
        return value if value is None else _resolve(value, claim, guard)
    with ExitStack() as stack:
        for wrap in middleware:
            stack.enter_context(wrap(claim.job))
        return _resolve(claim.handler.handle(claim.job), claim, guard)


def _resolve(value: object, claim: Claim, guard: Guard) -> object:
    return async_to_sync(_await)(value, claim, guard) if inspect.isawaitable(value) else value


async def _await(value: Awaitable[object], claim: Claim, guard: Guard) -> object:
    guard.task = asyncio.current_task()
    try:
        if claim.stop is not None and guard.task:
            guard.task.cancel()
        return await value
    finally:
        guard.task = None


def _call_atomically(claim: Claim, guard: Guard) -> Outcome:
    using = claim.job.database
    db = database(using)
    with isolation.undisturbed(claim), db.transaction(savepoint=True):
        # Register this hook first, so that none of the handler's comes between the commit and it.
        db.on_commit(lambda: setattr(claim, "committed", recorded))
        outcome = outcomes.of_return(_call(claim, guard))
        if outcome.kind == Kind.SUCCEEDED and claim.stop is None:
            claim.outcome, claim.ended = outcome, time.monotonic()
            if (recorded := successes.record_in_handler(using, claim)).rows:
                return outcome
            outcome = _LOST
        transaction.set_rollback(True, using)
    return outcome


def _warn_of_overrun(claim: Claim) -> None:
    logger.warning("%s starts in the place of a run that may still be going", claim.job)
    signals.send(signals.possible_overrun, claim.job)
    overruns.forget(claim)


def _receive_pending_interruption() -> None:
    """Python raises a thread's pending exception when that thread next enters a function."""
