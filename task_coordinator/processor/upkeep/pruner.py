"""Prunes finished jobs, and marks blocked ones that have lost their marks, a batch at a step."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator

from django.db import Error

from task_coordinator.config.conf import conf
from task_coordinator.processor.runtime.chore import Chore
from task_coordinator.store.jobs import retention
from task_coordinator.store.waiting import lost_marks

logger = logging.getLogger("task_coordinator")


class Pruner(Chore):
    name = "pruning"
    wait_after_refusal = 60

    def __init__(self, using: str) -> None:
        self._using = using
        self._sweep: Iterator[int] | None = None
        #: The seconds that this sweep has spent on jobs that have to stay.
        self._wasted = 0.0

    def on_error(self) -> None:
        self._sweep = None

    def step(self) -> float:
        began = time.monotonic()
        self._sweep = self._sweep or self._batches()
        try:
            if (count := next(self._sweep, None)) is not None:
                worked = time.monotonic() - began
                self._wasted += 0 if count else worked
                return worked  # It rests for as long as it worked.
        except Error:
            raise
        except Exception:
            logger.exception("A receiver of Django's delete signals stopped the pruning")
        self._sweep, wasted, self._wasted = None, self._wasted, 0
        kept = [span.total_seconds() for span in conf().retention.values() if span is not None]
        return max(min([5 * conf().lease.total_seconds(), *kept]), 1, 50 * wasted)

    def _batches(self) -> Iterator[int]:
        yield from lost_marks.sweep(self._using)
        yield 0  # This counts as wasted time, so that many blocked jobs make sweeps rarer.
        yield from retention.prune(self._using)
