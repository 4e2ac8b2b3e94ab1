"""The thread on which an async slot's sync calls run, ORM queries among them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any

from task_coordinator.execution.slot_connections import SlotConnections
from task_coordinator.processor.runtime.threads import new_thread


class SlotExecutor(Executor):
    """Not a ThreadPoolExecutor, which takes no calls while Python exits, and waits for stuck ones.

    The thread starts with the first call, so a slot that makes none costs no thread.
    """

    def __init__(self, on_start: Callable[[SlotConnections], None]) -> None:
        self._on_start = on_start
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._thread = new_thread("slot", self._run)
        self._first_call = threading.Lock()

    @property
    def has_started(self) -> bool:
        return self._first_call.locked()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, partial(fn, *args, **kwargs)))
        if self._first_call.acquire(blocking=False):
            self._thread.start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._calls.put(None)
        if wait and self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        self._on_start(connections := SlotConnections())
        while call := self._calls.get():
            _call(*call)
        connections.close()


def _call(future: Future[Any], function: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
