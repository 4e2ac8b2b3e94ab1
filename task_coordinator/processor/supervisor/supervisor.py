"""Spawns, watches and replaces worker processes. It runs no handler, so none can stall it."""

from __future__ import annotations

import logging
import signal
import time
from datetime import timedelta
from itertools import count
from math import inf
from multiprocessing.connection import wait

from task_coordinator.processor.runtime import stop_outcomes
from task_coordinator.processor.runtime.phases import Phase
from task_coordinator.processor.runtime.waker import Waker
from task_coordinator.processor.supervisor import worker_main
from task_coordinator.processor.supervisor.worker_process import WorkerProcess
from task_coordinator.processor.upkeep.upkeep import Upkeep

logger = logging.getLogger("task_coordinator")

#: Signals within this many seconds are one: `timeout`, for one, sends to its child and its group.
_SAME_SIGNAL_WITHIN = 0.03
#: How many workers in a row may be killed as they start, by want of memory or a faulty library.
_MOST_FAILED_STARTS = 5
_DEAD_LOOP = "One of the processor's loops has died. The log has the cause."


class Supervisor:
    def __init__(
        self,
        config: worker_main.WorkerConfig,
        upkeep: Upkeep,
        processes: int,
        shutdown_timeout: timedelta | None,
        burst: bool,
    ) -> None:
        self._config, self._upkeep, self._processes = config, upkeep, processes
        self._shutdown_timeout = shutdown_timeout
        self._look_every = 0.03 if burst else 0.25
        self._workers: list[WorkerProcess] = []
        self._numbers = count(1)
        self._waker = Waker()
        self._signals = self._failed_starts = 0
        self._is_stopping = False
        self._abort_at = inf
        self._failure: str | None = None

    def run(self) -> str | None:
        """Serves until it is told to stop. Returns what went wrong, if anything did."""
        before = {
            number: signal.signal(number, self._on_signal) for number in worker_main.STOP_SIGNALS
        }
        self._upkeep.start()
        try:
            while True:
                self._reap()
                self._begin_or_hasten_shutdown()
                if self._is_stopping and not self._workers:
                    return self._failure
                self._spawn()
                self._sleep(self._watch())
        finally:
            for worker in self._workers:
                worker.kill()
                worker.process.join()
                self._upkeep.note_exit(worker.read_exit())
            self._upkeep.stop()
            for number, handler in before.items():
                signal.signal(number, handler)
            self._waker.close()

    def _on_signal(self, *_: object) -> None:
        self._signals += 1
        self._waker.wake()

    def _begin_or_hasten_shutdown(self) -> None:
        now = time.monotonic()
        if self._upkeep.has_died:
            self._failure = _DEAD_LOOP
        if not self._is_stopping and (
            self._signals or self._failure or self._upkeep.burst.has_come
        ):
            self._is_stopping = True
            self._upkeep.stop_ticking()
            if self._shutdown_timeout is not None:
                self._abort_at = now + self._shutdown_timeout.total_seconds()
            if self._signals:
                self._drain()
                time.sleep(_SAME_SIGNAL_WITHIN)
                self._signals = 1
                logger.info("Stopping once the running jobs end. A second signal stops them too.")
        if self._signals > 1:
            self._abort_at = min(self._abort_at, now)
        if self._is_stopping:
            self._drain()

    def _drain(self) -> None:
        for worker in self._workers:
            was_told = worker.shared.is_shutting_down
            worker.shared.shut_down(self._abort_at)
            if not was_told:
                worker.waker.wake()

    def _spawn(self) -> None:
        serving = sum(not worker.shared.is_draining for worker in self._workers)
        for _ in range(0 if self._is_stopping else self._processes - serving):
            self._workers.append(WorkerProcess(self._config, self._upkeep, next(self._numbers)))

    def _reap(self) -> None:
        for worker in [worker for worker in self._workers if not worker.process.is_alive()]:
            self._workers.remove(worker)
            code = worker.process.exitcode or 0
            is_unexpected = not worker.is_done and not worker.was_killed
            if is_unexpected:
                logger.error("Worker process %d %s", worker.pid, stop_outcomes.describe_exit(code))
            if is_unexpected and worker.shared.phase is Phase.STARTING:
                self._failed_starts += 1 if code < 0 else _MOST_FAILED_STARTS
            else:
                self._failed_starts = 0
            if self._failed_starts >= _MOST_FAILED_STARTS:
                self._failure = "A worker could not start. Mend the error above, and start again."
            if worker.shared.phase is Phase.CRASHED:
                self._failure = _DEAD_LOOP
            self._upkeep.note_exit(worker.read_exit())

    def _watch(self) -> float:
        self._upkeep.watch()
        now = time.monotonic()
        return min([now + self._look_every, *(worker.watch(now) for worker in self._workers)])

    def _sleep(self, until: float) -> None:
        sentinels = [worker.process.sentinel for worker in self._workers]
        wait([self._waker.fileno(), *sentinels], max(until - time.monotonic(), 0))
        self._waker.wait(0)
