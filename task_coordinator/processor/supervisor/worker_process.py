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
from task_coordinator.processor.runtime.phases import Phase
from task_coordinator.processor.runtime.shared_state import SharedState
from task_coordinator.processor.runtime.stop_policy import EXIT_AFTER_ABORT, StuckWorker, kill_time
from task_coordinator.processor.runtime.waker import Waker
from task_coordinator.processor.supervisor import worker_main
from task_coordinator.processor.upkeep.recovery import WorkerExit
from task_coordinator.processor.upkeep.upkeep import Upkeep
from task_coordinator.processor.upkeep.workers import WorkerHandle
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
        upkeep.workers.add(number, WorkerHandle(self.shared, self.waker))
        self.process = _spawn.Process(
            target=worker_main.main, args=(config, upkeep.id, number, memory, self.waker)
        )
        # Block the stop signals, which the worker inherits, until it is ready for them.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, worker_main.STOP_SIGNALS)
        try:
            self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, worker_main.STOP_SIGNALS)
        self.pid = self.process.pid or 0

    @property
    def is_done(self) -> bool:
        return self.shared.phase is Phase.DONE

    def drain(self) -> None:
        self.shared.drain()
        self.waker.wake()

    def watch(self, now: float) -> float:
        """Deals with handlers that will not stop. Returns when to look again at the latest."""
        shared = self.shared
        running = shared.stops()
        # Signal only if the worker's watch is stuck, as that cuts short other jobs' system calls.
        if any(shared.watched_at < stop.at <= now - 0.2 for stop in running):
            with suppress(ProcessLookupError):
                os.kill(self.pid, INTERRUPT)
        if overdue := shared.overdue(running, now):
            has_outcomes = bool(shared.started() - {stop.run.job for stop in overdue})
            stuck = StuckWorker(
                overdue, shared.slots, len(running), shared.is_draining, has_outcomes
            )
            self.drain()
            self._kill_at = min(self._kill_at, kill_time(stuck, now))
        elif not self.is_done:
            self._kill_at = inf
        if self.is_done:
            self._kill_at = min(self._kill_at, now + _EXIT_WITHIN)
        if now >= self._kill_at or now >= shared.abort_at + EXIT_AFTER_ABORT:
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
        if not self.is_done:
            self._kill_group()  # Its jobs are about to be recorded as ended.
        now = time.monotonic()
        reasons = {stop.run.job: stop.reason for stop in self.shared.stops() if stop.at <= now}
        started = self.shared.started()
        self.process.close()
        self.waker.close()
        reasons = {job: reason for job, reason in reasons.items() if job in started}
        return WorkerExit(
            self.number, stop_outcomes.crashed(code), started, reasons, self.shared.fault
        )

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
