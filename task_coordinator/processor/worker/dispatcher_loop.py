"""The dispatcher's loop, whose step an idle slot may take on its own thread.

Waking the loop's thread, and being woken by it, would take longer than a quick job and its round.
"""

from __future__ import annotations

import threading
import time
from typing import Any

from django.db import connections

from task_coordinator.processor.runtime.loop import Chore, Loop
from task_coordinator.store import announcements

#: While slots take the steps, how often the loop's own thread takes one for its timers.
_LOOK_IN_EVERY = 0.05


class DispatcherLoop(Loop):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._turn = threading.Lock()
        self._wants_turn = True
        self._was_helped = False
        self._sleeps_until = 0.0

    def help(self) -> None:
        """From a slot's thread, between jobs: takes a step now, or has the loop take one."""
        if self._wants_turn or not self._turn.acquire(blocking=False):
            self.waker.wake()
            return
        try:
            is_fit = not (self._errors or self._refusals or self._is_stopping)
            wait = self._step_here() if is_fit else 0
        finally:
            self._turn.release()
        if self._errors or time.monotonic() + wait < self._sleeps_until or not wait:
            self.waker.wake()

    def _step_here(self) -> float:
        delivery = announcements.delivery
        handlers_own = connections[self.using], delivery.send
        connections[self.using], delivery.send = self._connection, self.signal_thread.send
        self._was_helped = True
        self._connection.inc_thread_sharing()
        try:
            return super()._take_step(self.chores[0])
        finally:
            self._connection.dec_thread_sharing()
            connections[self.using], delivery.send = handlers_own

    def _take_step(self, chore: Chore, is_last: bool = False) -> float:
        self._wants_turn = True
        with self._turn:
            wait = super()._take_step(chore, is_last)
            if self._was_helped:
                wait = min(wait, _LOOK_IN_EVERY)
            self._wants_turn = self._was_helped = False
            self._sleeps_until = time.monotonic() + wait
        return wait
