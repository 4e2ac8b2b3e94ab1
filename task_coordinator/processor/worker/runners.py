"""What fills a slot: a thread for sync handlers, or a chain of tasks for async ones."""

from __future__ import annotations

import asyncio
import contextvars
import ctypes
import logging
import signal
import threading
import time
from contextlib import suppress
from math import inf
from typing import Protocol

from asgiref.sync import SyncToAsync, ThreadSensitiveContext

from task_coordinator.exceptions import Interrupted
from task_coordinator.execution import calling
from task_coordinator.execution.slot_connections import SlotConnections, clean_context
from task_coordinator.processor.runtime.threads import new_thread
from task_coordinator.processor.worker.slot_executor import SlotExecutor
from task_coordinator.store.attempts.claims import Claim, Outcome

logger = logging.getLogger("task_coordinator")

#: Interrupts the main thread, even in a sleep or a read.
INTERRUPT = signal.SIGUSR2
#: Seconds for which a task may keep the event loop from cancelling it.
_YIELD_WITHIN = 0.5


class Pool(Protocol):
    """What a runner asks of the `RunnerPool` that it belongs to."""

    is_waking: bool

    def begin(self, runner: Runner) -> Claim | None: ...
    def end(self, runner: Runner, claim: Claim) -> None: ...
    def due_stop(self, slot: int, claim: Claim) -> Outcome | None: ...
    def report_crash(self) -> None: ...


class Runner(calling.Guard):
    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self.pool = pool
        self.slot = -1
        self.claim: Claim | None = None
        self.connections: SlotConnections | None = None
        #: Its job was recorded without it, and its slot given to another.
        self.is_abandoned = False
        self._ident = 0
        #: When its task was told to be cancelled, until the event loop has done so.
        self._cancelling_since = inf

    def wake(self) -> None:
        """Starts taking jobs from its pool's queue, in the slot that it was given."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def stop(self, claim: Claim, outcome: Outcome) -> None:
        """Interrupts the claim's handler, once."""
        with self.lock:
            if claim.stop is not None:
                self._stop_again()
                return
            claim.stop = outcome
            if self.armed is not claim:
                return
            if task := self.task:
                self._cancelling_since = time.monotonic()
                with suppress(RuntimeError):  # Its loop has just ended.
                    task.get_loop().call_soon_threadsafe(self._cancel, task)
            else:
                self._interrupt_thread()
            if self.connections:
                self.connections.cancel_queries(isinstance(self, MainRunner) and not task)

    def _cancel(self, task: asyncio.Task[object]) -> None:
        if self.task is task and self._cancelling_since < inf:
            task.cancel()
        self._cancelling_since = inf

    def _stop_again(self) -> None:
        """For a handler that has not stopped yet."""

    def _interrupt_thread(self) -> None:
        interruption = ctypes.py_object(Interrupted)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._ident), interruption)

    def _clean_up(self, claim: Claim) -> None:
        # Close every connection after a stop, which can land inside Django's own bookkeeping.
        is_stopped = claim.stop is not None
        if self.connections and self.connections.clean_up(is_stopped) and not is_stopped:
            logger.warning("%s left a transaction open, which was rolled back", claim.job)


class ThreadRunner(Runner):
    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._gate = threading.Lock()
        self._gate.acquire()
        self._is_closed = False

    def start(self) -> None:
        new_thread("slot", self.serve).start()

    def wake(self) -> None:
        self._gate.release()

    def close(self) -> None:
        self._is_closed = True
        with suppress(RuntimeError):
            self._gate.release()

    def serve(self) -> None:
        self._ident = threading.get_ident()
        context, pool = clean_context(), self.pool
        connections = self.connections = SlotConnections()
        try:
            while not self.is_abandoned and self._gate.acquire() and not self._is_closed:
                pool.is_waking = False
                while claim := pool.begin(self):
                    connections.check()
                    context.copy().run(calling.run, claim, self)
                    self._clean_up(claim)
                    pool.end(self, claim)
        except Exception:
            pool.report_crash()
        connections.close()


class MainRunner(ThreadRunner):
    """The main thread of a worker process."""

    _interrupted: Claim | None = None

    def serve(self) -> None:
        signal.signal(INTERRUPT, self._on_signal)
        super().serve()

    def _interrupt_thread(self) -> None:
        signal.pthread_kill(self._ident, INTERRUPT)

    def _on_signal(self, *_: object) -> None:
        claim = self.armed
        if claim is None or claim is self._interrupted or self.task:
            return
        # Look the stop up here, as the supervisor sends the signal if our watch thread cannot run.
        claim.stop = claim.stop or self.pool.due_stop(self.slot, claim)
        if claim.stop is not None:
            self._interrupted = claim
            raise Interrupted


class TaskRunner(Runner):
    """Each job is a task with a fresh context. The slot's ORM calls share one thread."""

    def __init__(self, pool: Pool, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(pool)
        self._loop = loop
        self._thread_key = ThreadSensitiveContext()
        self._executor = SlotExecutor(self._set_connections)
        SyncToAsync.context_to_thread_executor[self._thread_key] = self._executor
        self._context: contextvars.Context | None = None
        self._current: asyncio.Task[None] | None = None

    def wake(self) -> None:
        self._loop.call_soon_threadsafe(self._start)

    def close(self) -> None:
        del SyncToAsync.context_to_thread_executor[self._thread_key]
        self._executor.shutdown(wait=self.claim is None)

    def _stop_again(self) -> None:
        """A task that never awaits cannot be cancelled, and holds up every other."""
        is_late = time.monotonic() - self._cancelling_since > _YIELD_WITHIN
        if is_late and self.task and asyncio.current_task(self._loop) is self.task:
            self._interrupt_thread()
            self._cancelling_since = inf

    def _start(self) -> None:
        if self._context is None:
            self._ident = threading.get_ident()
            self._context = clean_context()
            self._context.run(SyncToAsync.thread_sensitive_context.set, self._thread_key)
        self.pool.is_waking = False
        self._take_next(self._context)

    def _take_next(self, context: contextvars.Context) -> None:
        if claim := self.pool.begin(self):
            self._current = self._loop.create_task(
                self._run(claim, context), context=context.copy()
            )

    async def _run(self, claim: Claim, context: contextvars.Context) -> None:
        try:
            if self.connections:
                self.connections.check()
            await calling.arun(claim, self)
            # This queues behind any call that a cancelled handler left running on that thread.
            if self._executor.has_started:
                await calling.off_the_loop(self._clean_up, claim)
            self.pool.end(self, claim)
            self._take_next(context)
        except Exception:
            self.pool.report_crash()

    def _set_connections(self, connections: SlotConnections) -> None:
        self.connections = connections


def run_event_loop(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    while True:
        # asyncio lets these two out of a task that a handler started. The loop must go on.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
            break
    loop.close()
