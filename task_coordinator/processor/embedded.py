"""A processor on threads inside an existing process."""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Iterable
from typing import Self

from task_coordinator import options, registry
from task_coordinator.durations import Duration, parse_duration
from task_coordinator.processor import stops
from task_coordinator.processor.bell import Bell
from task_coordinator.processor.board import GRACE, MOST_SLOTS, Board
from task_coordinator.processor.dispatcher import Lifespan
from task_coordinator.processor.recovery import Remains
from task_coordinator.processor.threads import is_processor_thread, new_thread
from task_coordinator.processor.upkeep import Post, Upkeep
from task_coordinator.processor.worker import Worker
from task_coordinator.scheduler import Scheduler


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
        self._running: tuple[threading.Thread, Post] | None = None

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
                post = Post(Board(bytearray(Board.size(self._slots)), self._slots), Bell())
                thread = new_thread("watch", self._run, upkeep, post)
                self._running = thread, post
                thread.start()
                atexit.register(self._stop_at_exit)
        return self

    def stop(self, timeout: Duration | None = None) -> None:
        """Claims no more, and waits for running jobs. After `timeout` they are stopped."""
        limit = options.argument("timeout", options.optional(parse_duration), timeout)
        if self._running is None:
            return
        thread, (board, bell) = self._running
        if limit is not None:
            board.abort_at = time.monotonic() + limit.total_seconds()
        board.stopping = board.draining = True
        bell.ring()
        # A handler or receiver that stops its own processor would wait for itself.
        if not is_processor_thread():
            thread.join()
        atexit.unregister(self._stop_at_exit)

    def _stop_at_exit(self) -> None:
        self.stop("5s")

    def _run(self, upkeep: Upkeep, post: Post) -> None:
        board = post.board
        worker = Worker(upkeep.using, self._handlers, upkeep.id, 1, *post, Lifespan(), False)
        upkeep.enlist(1, post)
        upkeep.start()
        worker.start()
        try:
            while worker.watch():
                upkeep.watch()
                if upkeep.has_died or board.stopping:
                    board.stopping = board.draining = True
                    upkeep.wind_down()
                if board.abort_at and time.monotonic() > board.abort_at + 2 * GRACE:
                    break
        finally:
            board.draining = True
            worker.close()
            upkeep.bury(Remains(1, stops.PROCESSOR_LOST, board.started(), fault=board.fault))
            upkeep.stop()
