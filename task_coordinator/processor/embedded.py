"""A processor on threads inside an existing process."""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Iterable
from math import inf
from typing import Self

from task_coordinator.config import options, registry
from task_coordinator.processor.runtime import stop_outcomes
from task_coordinator.processor.runtime.shared_state import MOST_SLOTS, SharedState
from task_coordinator.processor.runtime.stop_policy import EXIT_AFTER_ABORT
from task_coordinator.processor.runtime.threads import is_processor_thread, new_thread
from task_coordinator.processor.runtime.waker import Waker
from task_coordinator.processor.upkeep.recovery import WorkerExit
from task_coordinator.processor.upkeep.upkeep import Upkeep
from task_coordinator.processor.upkeep.workers import WorkerHandle
from task_coordinator.processor.worker.dispatcher import WorkerLimits
from task_coordinator.processor.worker.worker import Worker
from task_coordinator.scheduler import Scheduler
from task_coordinator.values.durations import Duration, parse_duration


class Processor:
    """It installs no signal handlers, and cannot stop a sync handler that is blocked."""

    def __init__(
        self,
        methods: Iterable[str] | str | None = None,
        concurrency: int = 1,
        using: str | None = None,
    ) -> None:
        self._handlers = registry.select(methods)
        self._slots = options.argument("concurrency", options.integer(1, MOST_SLOTS), concurrency)
        self._scheduler = Scheduler(using)
        self._lock = threading.Lock()
        self._running: tuple[threading.Thread, WorkerHandle] | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def is_running(self) -> bool:
        return self._running is not None and self._running[0].is_alive()

    def start(self) -> Self:
        """Returns at once. Starting a running processor is harmless."""
        with self._lock:
            if not self.is_running:
                upkeep = Upkeep(self._scheduler.database, self._handlers, self._slots)
                handle = WorkerHandle(
                    SharedState(bytearray(SharedState.size(self._slots)), self._slots), Waker()
                )
                thread = new_thread("watch", self._run, upkeep, handle)
                self._running = thread, handle
                thread.start()
                atexit.register(self._stop_at_exit)
        return self

    def stop(self, timeout: Duration | None = None) -> None:
        """Claims no more, and waits for running jobs. After `timeout` they are stopped."""
        limit = options.argument("timeout", options.optional(parse_duration), timeout)
        if self._running is None:
            return
        thread, (shared, waker) = self._running
        shared.shut_down(inf if limit is None else time.monotonic() + limit.total_seconds())
        waker.wake()
        # A handler or receiver that stops its own processor would wait for itself.
        if not is_processor_thread():
            thread.join()
        atexit.unregister(self._stop_at_exit)

    def _stop_at_exit(self) -> None:
        self.stop("5s")

    def _run(self, upkeep: Upkeep, handle: WorkerHandle) -> None:
        shared = handle.shared
        worker = Worker(upkeep.using, self._handlers, upkeep.id, 1, *handle, WorkerLimits(), False)
        upkeep.workers.add(1, handle)
        upkeep.start()
        worker.start()
        try:
            while worker.watch():
                upkeep.watch()
                if upkeep.has_died or shared.is_shutting_down:
                    shared.shut_down()
                    upkeep.stop_ticking()
                if time.monotonic() > shared.abort_at + EXIT_AFTER_ABORT:
                    break
        finally:
            shared.drain()
            worker.close()
            upkeep.note_exit(
                WorkerExit(1, stop_outcomes.PROCESSOR_LOST, shared.started(), fault=shared.fault)
            )
            upkeep.stop()
