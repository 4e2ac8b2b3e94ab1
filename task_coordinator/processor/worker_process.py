"""A worker process, as its supervisor sees it."""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
from contextlib import suppress
from math import inf
from multiprocessing import resource_tracker

import psutil

from task_coordinator.processor import child, stops
from task_coordinator.processor.bell import Bell
from task_coordinator.processor.board import GRACE, Board, Stop
from task_coordinator.processor.recovery import Remains
from task_coordinator.processor.runners import INTERRUPT
from task_coordinator.processor.upkeep import Post, Upkeep

_spawn = multiprocessing.get_context("spawn")

#: Seconds that a drained worker gets to deliver its signals and exit.
_EXIT_WITHIN = 30.0


class WorkerProcess:
    def __init__(self, orders: child.Orders, upkeep: Upkeep, number: int) -> None:
        memory = _spawn.RawArray("B", Board.size(orders.slots))
        self.number = number
        self.board, self.bell = Board(memory, orders.slots), Bell()
        self.was_killed = False
        self._kill_at = inf
        upkeep.enlist(number, Post(self.board, self.bell))
        self.process = _spawn.Process(
            target=child.main, args=(orders, upkeep.id, number, memory, self.bell)
        )
        # The worker inherits the block, so a Ctrl-C cannot hit it before it is ready for one.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, child.STOP_SIGNALS)
        try:
            self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, child.STOP_SIGNALS)
        self.pid = self.process.pid or 0

    def drain(self) -> None:
        self.board.draining = True
        self.bell.ring()

    def watch(self, now: float) -> float:
        """Deals with handlers that will not stop. Returns when to look again at the latest."""
        board = self.board
        running = board.stops()
        # Only when the worker's watch is stuck: a signal cuts short other jobs' system calls.
        if any(board.watched_at < stop.at <= now - 0.2 for stop in running):
            with suppress(ProcessLookupError):
                os.kill(self.pid, INTERRUPT)
        if overdue := board.overdue(running, now):
            self._retire(overdue, len(running), now)
        elif not board.done:
            self._kill_at = inf
        if board.done:
            self._kill_at = min(self._kill_at, now + _EXIT_WITHIN)
        # After an abort, it has a moment more to save outcomes, if the database is there.
        if now >= self._kill_at or (board.abort_at and now >= board.abort_at + 2 * GRACE):
            self.kill()
        return min(
            (stop.kill_at if stop.kill_at > now else now + 0.02 for stop in running), default=inf
        )

    def kill(self) -> None:
        """The worker, its process group, and descendants that have left the group."""
        self.was_killed = True
        with suppress(psutil.Error):
            worker = psutil.Process(self.pid)
            for process in (worker, *worker.children(recursive=True)):
                with suppress(psutil.Error):
                    process.kill()
        self._kill_group()

    def remains(self) -> Remains:
        """After its exit."""
        code = self.process.exitcode or 0
        if not self.board.done:
            self._kill_group()  # Its jobs are about to be recorded as ended.
        now = time.monotonic()
        reasons = {stop.job: stop.reason for stop in self.board.stops() if stop.at <= now}
        started = self.board.started()
        self.process.close()
        self.bell.close()
        reasons = {job: reason for job, reason in reasons.items() if job in started}
        return Remains(self.number, stops.crashed(code), started, reasons, self.board.fault)

    def _retire(self, overdue: list[Stop], running: int, now: float) -> None:
        """Kills the process once that can harm no other job, or once waiting would do more harm."""
        was_draining = self.board.draining
        self.drain()
        if self.board.slots == 1 or any(stop.replaced_at <= now for stop in overdue):
            self._kill_at = now
        elif was_draining and len(overdue) == running:
            has_outcomes = self.board.started() - {stop.job for stop in overdue}
            self._kill_at = min(self._kill_at, now + GRACE if has_outcomes else now)

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
