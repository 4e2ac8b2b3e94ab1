"""A worker: a dispatcher, its slots, and a watch that stops the jobs which are due to stop."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Mapping

from task_coordinator.config.conf import conf
from task_coordinator.config.registry import Handler
from task_coordinator.models.attempt_context import AttemptContext
from task_coordinator.processor.runtime.phases import Facts, Phase, phase_of
from task_coordinator.processor.runtime.shared_state import SharedState
from task_coordinator.processor.runtime.signal_thread import SignalThread
from task_coordinator.processor.runtime.stop_policy import Stop
from task_coordinator.processor.runtime.waker import Waker
from task_coordinator.processor.worker.dispatcher import Dispatcher, WorkerLimits
from task_coordinator.processor.worker.dispatcher_loop import DispatcherLoop
from task_coordinator.processor.worker.slots import Slots
from task_coordinator.store import wakeups
from task_coordinator.store.attempts.claiming import Claimant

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
        self.slots = Slots(shared, waker.wake, take_round=lambda: self._loop.step_from_slot())
        context = AttemptContext(lambda: shared.is_shutting_down, waker.wake)
        claimant = Claimant(processor, number, context)
        self._dispatcher = Dispatcher(
            using, handlers, claimant, self.slots, self._signal_thread, limits
        )
        step_timeout = max(conf().lease.total_seconds() / 2, 2)
        self._loop: DispatcherLoop = DispatcherLoop(
            using, "dispatcher", [self._dispatcher], self._signal_thread, step_timeout, waker
        )

    def start(self) -> None:
        """From the thread that will watch it, which is the one writer of its phase."""
        self._shared.phase = Phase.SERVING
        wakeups.subscribers[self._using].append(self._waker.wake)
        self._signal_thread.start()
        self._loop.start()

    def watch(self) -> bool:
        """One look, then a sleep. It never waits for the database. False at the worker's end."""
        shared, loop = self._shared, self._loop
        wait = self._stop_due_jobs(time.monotonic())
        loop.cut_if_stalled(time.monotonic())
        shared.is_unwell, shared.fault = not loop.is_healthy, " ".join(loop.faults)
        facts = Facts(
            has_crashed=loop.has_died or self.slots.has_died,
            is_told_to_drain=shared.is_draining,
            has_drained=self._dispatcher.has_drained.is_set(),
            is_busy=bool(shared.is_busy),
            is_database_away=loop.is_database_away,
        )
        shared.phase = phase = phase_of(facts)
        if phase in (Phase.DONE, Phase.CRASHED):
            return False
        self._dispatcher.has_drained.wait(wait)
        return True

    def close(self) -> None:
        self._shared.fault = " ".join(self._loop.faults)
        wakeups.subscribers[self._using].remove(self._waker.wake)
        self._loop.stop(at_once=not self._dispatcher.has_drained.is_set())
        self._signal_thread.stop()
        self.slots.close()

    def _stop_due_jobs(self, now: float) -> float:
        """Returns the seconds until the next look."""
        stops = self._shared.stops()
        for stop in stops:
            if stop.at <= now:
                self.slots.interrupt(stop.run.slot)
        self._shared.watched_at = now
        for stop in self._shared.overdue(stops, now):
            self._give_up_on(stop, now)
        waits = [stop.at - now for stop in stops if stop.at > now]
        return min([_BUSY_LOOK if stops else _IDLE_LOOK, *waits])

    def _give_up_on(self, stop: Stop, now: float) -> None:
        if not self._owns_process:
            self.slots.abandon(stop.run.slot)
        elif stop.replaced_at <= now:
            os.killpg(0, signal.SIGKILL)  # Do not wait for the supervisor, which may be frozen.
        else:
            self._shared.drain()
            self._waker.wake()
