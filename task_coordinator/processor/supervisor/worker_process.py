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

from task_coordinator.processor.runtime import stop_outcomes
from task_coordinator.processor.runtime.shared_state import GRACE, SharedState, Stop
from task_coordinator.processor.runtime.waker import Waker
from task_coordinator.processor.supervisor import worker_main
from task_coordinator.processor.upkeep.recovery import WorkerExit
from task_coordinator.processor.upkeep.upkeep import Upkeep, WorkerHandle
from task_coordinator.processor.worker.runners import INTERRUPT

_spawn = multiprocessing.get_context("spawn")

#: Seconds that a drained worker gets to deliver its signals and exit.
_EXIT_WITHIN = 30.0


class WorkerProcess:
    def __init__(self, config: worker_main.WorkerConfig, upkeep: Upkeep, number: int) -> None:
        memory = _spawn.RawArray("B", SharedState.size(config.slots))
        self.number = number
        self.shared, self.waker = SharedState(memory, config.slots), Waker()
        self.was_killed = False
        self._kill_at = inf
        upkeep.add_worker(number, WorkerHandle(self.shared, self.waker))
        self.process = _spawn.Process(
            target=worker_main.main, args=(config, upkeep.id, number, memory, self.waker)
        )
        # The worker inherits the block, so a Ctrl-C cannot hit it before it is ready for one.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, worker_main.STOP_SIGNALS)
        try:
            self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, worker_main.STOP_SIGNALS)
        self.pid = self.process.pid or 0

    def drain(self) -> None:
        self.shared.draining = True
        self.waker.wake()

    def watch(self, now: float) -> float:
        """Deals with handlers that will not stop. Returns when to look again at the latest."""
        shared = self.shared
        running = shared.stops()
        # Only when the worker's watch is stuck: a signal cuts short other jobs' system calls.
        if any(shared.watched_at < stop.at <= now - 0.2 for stop in running):
            with suppress(ProcessLookupError):
                os.kill(self.pid, INTERRUPT)
        if overdue := shared.overdue(running, now):
            self._retire(overdue, len(running), now)
        elif not shared.done:
            self._kill_at = inf
        if shared.done:
            self._kill_at = min(self._kill_at, now + _EXIT_WITHIN)
        # After an abort, it has a moment more to save outcomes, if the database is there.
        if now >= self._kill_at or (shared.abort_at and now >= shared.abort_at + 2 * GRACE):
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

    def read_exit(self) -> WorkerExit:
        """After its exit."""
        code = self.process.exitcode or 0
        if not self.shared.done:
            self._kill_group()  # Its jobs are about to be recorded as ended.
        now = time.monotonic()
        reasons = {stop.job: stop.reason for stop in self.shared.stops() if stop.at <= now}
        started = self.shared.started()
        self.process.close()
        self.waker.close()
        reasons = {job: reason for job, reason in reasons.items() if job in started}
        return WorkerExit(
            self.number, stop_outcomes.crashed(code), started, reasons, self.shared.fault
        )

    def _retire(self, overdue: list[Stop], running: int, now: float) -> None:
        """Kills the process once that can harm no other job, or once waiting would do more harm."""
        was_draining = self.shared.draining
        self.drain()
        if self.shared.slots == 1 or any(stop.replaced_at <= now for stop in overdue):
            self._kill_at = now
        elif was_draining and len(overdue) == running:
            has_outcomes = self.shared.started() - {stop.job for stop in overdue}
            self._kill_at = min(self._kill_at, now + GRACE if has_outcomes else now)

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
