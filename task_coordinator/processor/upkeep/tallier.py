"""Keeps the tallies up to date, a slice at a step."""

from __future__ import annotations

import time
from collections.abc import Iterator

from task_coordinator.processor.runtime.chore import Chore
from task_coordinator.store.stats import tallies

#: It rests this many times as long as it worked, so it takes a twentieth of a core at most.
REST = 19
BUSY_INTERVAL, IDLE_INTERVAL = 10, 30


class Tallier(Chore):
    name = "tallying"
    wait_after_refusal = IDLE_INTERVAL

    def __init__(self, using: str) -> None:
        self._using = using
        self._sweep: Iterator[None] | None = None

    def on_error(self) -> None:
        self._sweep = None

    def step(self) -> float:
        began, was_busy = time.monotonic(), self._sweep is not None
        self._sweep = self._sweep or tallies.catch_up(self._using)
        for _ in self._sweep:
            return min((time.monotonic() - began) * REST, BUSY_INTERVAL)
        self._sweep = None
        return BUSY_INTERVAL if was_busy else IDLE_INTERVAL
