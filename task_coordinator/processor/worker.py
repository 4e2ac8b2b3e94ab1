"""A worker: a dispatcher, its slots, and a watch that stops the jobs which are due to stop."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Mapping

from task_coordinator.conf import conf
from task_coordinator.processor.bell import Bell
from task_coordinator.processor.board import Board, Stop
from task_coordinator.processor.courier import Courier
from task_coordinator.processor.dispatcher import Dispatcher, Lifespan
from task_coordinator.processor.helped_loop import HelpedLoop
from task_coordinator.processor.slots import Slots
from task_coordinator.registry import Handler
from task_coordinator.store import wakeups
from task_coordinator.store.claiming import Claimant
from task_coordinator.store.claims import Tether

#: The longest that the watch sleeps while a job runs, and while none does.
_BUSY_LOOK, _IDLE_LOOK = 0.05, 0.2


class Worker:
    def __init__(
        self,
        using: str,
        handlers: Mapping[str, Handler],
        processor: int,
        number: int,
        board: Board,
        bell: Bell,
        lifespan: Lifespan,
        owns_process: bool,
    ) -> None:
        self._using, self._board, self._bell = using, board, bell
        self._owns_process = owns_process
        self._courier = Courier()
        self.slots = Slots(board, bell.ring, take_round=lambda: self._loop.help())
        claimant = Claimant(processor, number, Tether(lambda: bool(board.stopping), bell.ring))
        self._dispatcher = Dispatcher(
            using, handlers, claimant, self.slots, self._courier, lifespan
        )
        patience = max(conf().lease.total_seconds() / 2, 2)
        self._loop: HelpedLoop = HelpedLoop(
            using, "dispatcher", [self._dispatcher], self._courier, patience, bell
        )

    def start(self) -> None:
        wakeups.subscribers[self._using].append(self._bell.ring)
        self._courier.start()
        self._loop.start()
        self._board.booted = True

    def watch(self) -> bool:
        """One look, then a sleep. It never waits for the database. False once it has drained."""
        now = time.monotonic()
        self._loop.cut_if_stalled(now)
        stops = self._board.stops()
        wait = _BUSY_LOOK if stops else _IDLE_LOOK
        for stop in stops:
            if stop.at <= now:
                self.slots.interrupt(stop.slot)
            else:
                wait = min(wait, stop.at - now)
        self._board.watched_at = now
        for stop in self._board.overdue(stops, now):
            self._give_up_on(stop, now)
        self._board.is_unwell, self._board.has_died = not self._loop.is_healthy, self._loop.has_died
        self._board.fault = " ".join(self._loop.faults)
        # With no job and no claim in doubt, a stop need not wait for the database to come back.
        if self._board.draining and self._loop.is_failing and not self._board.busy:
            self._board.done = True
            return False
        has_died = self._board.has_died or self.slots.has_died
        return not has_died and not self._dispatcher.done.wait(wait)

    def close(self) -> None:
        self._board.fault = " ".join(self._loop.faults)
        wakeups.subscribers[self._using].remove(self._bell.ring)
        self._loop.stop(at_once=not self._dispatcher.done.is_set())
        self._courier.stop()
        self.slots.close()

    def _give_up_on(self, stop: Stop, now: float) -> None:
        if not self._owns_process:
            self.slots.abandon(stop.slot)
        elif stop.replaced_at <= now:
            os.killpg(0, signal.SIGKILL)  # The supervisor may be frozen.
        else:
            self._board.draining = True
            self._bell.ring()
