"""A worker's slots, and the claimed jobs that queue for them.

A runner keeps its slot while there are jobs in its queue, and wakes the next runner when it takes
one. So quick jobs run one after another on one thread, and slow ones spread over all the slots.
"""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from math import inf

from task_coordinator.execution import outcomes
from task_coordinator.processor.runtime import stop_outcomes
from task_coordinator.processor.runtime.shared_state import SharedState
from task_coordinator.processor.runtime.threads import new_thread
from task_coordinator.processor.worker import runners
from task_coordinator.processor.worker.runners import MainRunner, Runner, TaskRunner, ThreadRunner
from task_coordinator.store.attempts.claims import Claim, Outcome

logger = logging.getLogger("task_coordinator")


class Slots:
    def __init__(
        self, shared: SharedState, wake: Callable[[], None], take_round: Callable[[], None]
    ) -> None:
        self.shared = shared
        self._wake, self._take_round = wake, take_round
        self.lock = threading.Lock()
        self.free = list(reversed(range(shared.slots)))
        self.free_cells = list(range(len(shared.cells)))
        self.occupants: dict[int, Runner] = {}
        #: Claims with an outcome, for the dispatcher to take.
        self.finished: deque[Claim] = deque()
        self.has_died = False
        self._threads = RunnerPool(self, self._new_thread)
        self._tasks = RunnerPool(self, self._new_task)
        self._loop: asyncio.AbstractEventLoop | None = None

    def use_main_thread(self) -> MainRunner:
        self._threads.first = runner = MainRunner(self._threads)
        self._threads.everyone.append(runner)
        self._threads.idle.append(runner)
        return runner

    def give(self, claims: Sequence[Claim]) -> None:
        """Queues the claims of one method."""
        handler = claims[0].handler
        # Give an atomic handler a thread even if it is async, as a transaction belongs to one.
        pool = self._tasks if handler.is_async and not handler.atomic else self._threads
        pool.queue.extend(claims)
        pool.wake_a_runner()

    def has_queue(self) -> bool:
        return bool(self._threads.queue or self._tasks.queue)

    def take_finished(self) -> list[Claim]:
        return [self.finished.popleft() for _ in range(len(self.finished))]

    def take_back(self, claimed_before: float) -> list[Claim]:
        taken = []
        for queue in (self._threads.queue, self._tasks.queue):
            try:
                while queue[0].claimed < claimed_before:
                    taken.append(queue.popleft())
            except IndexError:
                pass
        return taken

    def forget(self, claims: Sequence[Claim]) -> None:
        """Their outcomes are recorded, so a crash no longer leaves them in doubt."""
        cells = self.shared.cells
        for claim in claims:
            if claim.cell is not None:
                cells[claim.cell] = 0
                self.free_cells.append(claim.cell)

    def due_stop(self, slot: int, claim: Claim) -> Outcome | None:
        stop = self.shared.stop_of(slot)
        if (
            stop
            and (stop.run.job, stop.run.token) == (claim.id, claim.token)
            and stop.at <= time.monotonic()
        ):
            return stop_outcomes.stopped(stop.reason, claim.timeout)
        return None

    def interrupt(self, slot: int) -> None:
        runner = self.occupants.get(slot)
        if runner and (claim := runner.claim) and (outcome := self.due_stop(slot, claim)):
            runner.stop(claim, outcome)

    def abandon(self, slot: int) -> None:
        """Ends the attempt of a handler that will not stop, and gives its slot to another."""
        if (runner := self.occupants.get(slot)) is None:
            return
        with runner.lock:
            if (claim := runner.claim) is None or claim.stop is None:
                return
            runner.is_abandoned = True
        # Record a copy: the handler's thread still holds the claim, and may write an outcome to it.
        stand_in = copy(claim)
        stand_in.ended = time.monotonic()
        outcomes.conclude(stand_in, replace(claim.stop, abandoned=True))
        self.finished.append(stand_in)
        self.release(runner)

    def release(self, runner: Runner) -> None:
        self.shared.vacate(runner.slot)
        pool = self._threads if runner.pool is self._threads else self._tasks
        with self.lock:
            del self.occupants[runner.slot]
            self.free.append(runner.slot)
            if not runner.is_abandoned:
                pool.idle.append(runner)
        self._threads.wake_a_runner()
        self._tasks.wake_a_runner()
        # Only the last busy thread takes the round itself, since a round blocks.
        if pool is self._threads and not self.occupants and not runner.is_abandoned:
            self._take_round()
        else:
            self._wake()

    def close(self) -> None:
        for runner in (*self._threads.everyone, *self._tasks.everyone):
            runner.close()
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _new_thread(self) -> Runner:
        runner = ThreadRunner(self._threads)
        runner.start()
        return runner

    def _new_task(self) -> Runner:
        if self._loop is None:
            self._loop = loop = asyncio.new_event_loop()
            new_thread("event loop", runners.run_event_loop, loop).start()
        return TaskRunner(self._tasks, self._loop)


class RunnerPool:
    """The runners of one kind, and their queue."""

    def __init__(self, slots: Slots, new_runner: Callable[[], Runner]) -> None:
        self.slots = slots
        self.queue: deque[Claim] = deque()
        self.everyone: list[Runner] = []
        self.idle: list[Runner] = []
        #: The runner to use whenever it is idle.
        self.first: Runner | None = None
        self.is_waking = False
        self._new_runner = new_runner

    def wake_a_runner(self) -> None:
        slots = self.slots
        if not self.queue:
            return
        with slots.lock:
            if self.is_waking or not slots.free:
                return
            if not self.idle:
                self.everyone.append(self._new_runner())
                self.idle.append(self.everyone[-1])
            runner = self.idle.pop(self.idle.index(self.first) if self.first in self.idle else -1)
            runner.slot, self.is_waking = slots.free.pop(), True
            slots.occupants[runner.slot] = runner
        runner.wake()

    def begin(self, runner: Runner) -> Claim | None:
        """The runner's next job. With none left, it has given up its slot."""
        slots = self.slots
        shared = slots.shared
        while not runner.is_abandoned:
            try:
                claim = self.queue.popleft()
            except IndexError:
                slots.release(runner)
                break
            now = time.monotonic()
            if not shared.may_start(claim.claimed, now):
                slots.finished.append(claim)
                continue
            runner.claim, claim.started = claim, now
            cell = claim.cell = slots.free_cells.pop()
            shared.cells[cell] = claim.id
            deadline = now + claim.timeout.total_seconds() if claim.timeout else inf
            shared.occupy(
                runner.slot, claim.id, claim.token, claim.claimed, deadline, claim.replaceable_at
            )
            if slots.free and not self.is_waking:
                self.wake_a_runner()
            return claim
        return None

    def end(self, runner: Runner, claim: Claim) -> None:
        runner.claim = None
        if claim.stop is not None:
            with runner.lock:
                if runner.is_abandoned:
                    return
        self.slots.finished.append(claim)

    def due_stop(self, slot: int, claim: Claim) -> Outcome | None:
        return self.slots.due_stop(slot, claim)

    def report_crash(self) -> None:
        """For a fault in a runner's own code, which would otherwise idle its slot for good."""
        logger.exception("A slot has died")
        self.slots.has_died = True
