"""The dispatcher's loop, whose step an idle slot may take on its own thread.

Waking the loop's thread, and being woken by it, takes longer than a quick job and its round. So the
last slot to go idle borrows the loop's connection, and takes the step itself. A drain of
at-most-once jobs is 7% faster for it.

One lock makes the two take turns. The loop's own thread has priority: while it wants the lock, a
slot only wakes it. It also takes every step after an error, and one every 50 ms for its timers.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from django.db import connections

from task_coordinator.processor.runtime.chore import Chore
from task_coordinator.processor.runtime.loop import Loop
from task_coordinator.store import announcements

_OWN_STEP_EVERY = 0.05


class DispatcherLoop(Loop):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._lock = threading.Lock()
        self._wants_lock = True
        self._has_slot_stepped = False
        self._sleeps_until = 0.0

    def step_from_slot(self) -> None:
        """From a slot's thread, between jobs: takes a step now, or has the loop take one."""
        if self._wants_lock or not self._lock.acquire(blocking=False):
            self.waker.wake()
            return
        try:
            may_step = not (self._outages or self._refusals or self._is_stopping)
            wait = self._step_on_this_thread() if may_step else 0
        finally:
            self._lock.release()
        if self._outages or not wait or time.monotonic() + wait < self._sleeps_until:
            self.waker.wake()

    def _step_on_this_thread(self) -> float:
        delivery, connection, dispatcher = (
            announcements.delivery,
            self._db.connection,
            self.chores[0],
        )
        handlers_own = connections[self.using], delivery.send
        connections[self.using], delivery.send = connection, self.signal_thread.send
        self._has_slot_stepped = True
        connection.inc_thread_sharing()
        try:
            return super()._take_step(dispatcher, dispatcher.step)
        finally:
            connection.dec_thread_sharing()
            connections[self.using], delivery.send = handlers_own

    def _take_step(self, chore: Chore, step: Callable[[], float]) -> float:
        self._wants_lock = True
        with self._lock:
            wait = super()._take_step(chore, step)
            if self._has_slot_stepped:
                wait = min(wait, _OWN_STEP_EVERY)
            self._wants_lock = self._has_slot_stepped = False
            self._sleeps_until = time.monotonic() + wait
        return wait
