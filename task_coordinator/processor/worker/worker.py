"""A worker: a dispatcher, its slots, and a watch that stops the jobs which are due to stop."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Mapping

from task_coordinator.config.conf import conf
from task_coordinator.config.registry import Handler
from task_coordinator.processor.runtime.shared_state import SharedState, Stop
from task_coordinator.processor.runtime.signal_thread import SignalThread
from task_coordinator.processor.runtime.waker import Waker
from task_coordinator.processor.worker.dispatcher import Dispatcher, WorkerLimits
from task_coordinator.processor.worker.dispatcher_loop import DispatcherLoop
from task_coordinator.processor.worker.slots import Slots
from task_coordinator.store import wakeups
from task_coordinator.store.attempts.claiming import Claimant
from task_coordinator.store.attempts.claims import AttemptContext

#: The longest that the watch sleeps while a job runs, and while none does.
_BUSY_LOOK, _IDLE_LOOK = 0.05, 0.2


class Worker:
    def __init__(
        self,
        using: str,
        handlers: Mapping[str, Handler],
        processor: int,
        number: int,
        shared: SharedState,
        waker: Waker,
        limits: WorkerLimits,
        owns_process: bool,
    ) -> None:
        self._using, self._shared, self._waker = using, shared, waker
        self._owns_process = owns_process
        self._signal_thread = SignalThread()
        self.slots = Slots(shared, waker.wake, take_round=lambda: self._loop.help())
        claimant = Claimant(
            processor, number, AttemptContext(lambda: bool(shared.stopping), waker.wake)
        )
        self._dispatcher = Dispatcher(
            using, handlers, claimant, self.slots, self._signal_thread, limits
        )
        patience = max(conf().lease.total_seconds() / 2, 2)
        self._loop: DispatcherLoop = DispatcherLoop(
            using, "dispatcher", [self._dispatcher], self._signal_thread, patience, waker
        )

    def start(self) -> None:
        wakeups.subscribers[self._using].append(self._waker.wake)
        self._signal_thread.start()
        self._loop.start()
        self._shared.booted = True

    def watch(self) -> bool:
        """One look, then a sleep. It never waits for the database. False once it has drained."""
        now = time.monotonic()
        self._loop.cut_if_stalled(now)
        stops = self._shared.stops()
        wait = _BUSY_LOOK if stops else _IDLE_LOOK
        for stop in stops:
            if stop.at <= now:
                self.slots.interrupt(stop.slot)
            else:
                wait = min(wait, stop.at - now)
        self._shared.watched_at = now
        for stop in self._shared.overdue(stops, now):
            self._give_up_on(stop, now)
        self._shared.is_unwell, self._shared.has_died = (
            not self._loop.is_healthy,
            self._loop.has_died,
        )
        self._shared.fault = " ".join(self._loop.faults)
        # With no job and no claim in doubt, a stop need not wait for the database to come back.
        if self._shared.draining and self._loop.is_failing and not self._shared.busy:
            self._shared.done = True
            return False
        has_died = self._shared.has_died or self.slots.has_died
        return not has_died and not self._dispatcher.done.wait(wait)

    def close(self) -> None:
        self._shared.fault = " ".join(self._loop.faults)
        wakeups.subscribers[self._using].remove(self._waker.wake)
        self._loop.stop(at_once=not self._dispatcher.done.is_set())
        self._signal_thread.stop()
        self.slots.close()

    def _give_up_on(self, stop: Stop, now: float) -> None:
        if not self._owns_process:
            self.slots.abandon(stop.slot)
        elif stop.replaced_at <= now:
            os.killpg(0, signal.SIGKILL)  # The supervisor may be frozen.
        else:
            self._shared.draining = True
            self._waker.wake()
