"""Calls signal receivers on a thread of their own, so that a slow one holds up no loop."""

import logging
import queue

from django.dispatch import Signal

from task_coordinator import signals
from task_coordinator.execution.slot_connections import SlotConnections, clean_context
from task_coordinator.models import Job
from task_coordinator.processor.runtime.threads import new_thread

logger = logging.getLogger("task_coordinator")

#: Seconds that a stop waits for any one delivery.
_DELIVERY_TIMEOUT = 10.0


class SignalThread:
    def __init__(self) -> None:
        self._queue: queue.Queue[tuple[Signal, Job] | None] = queue.Queue()
        self._thread = new_thread("signals", self._run)

    @property
    def backlog(self) -> int:
        return self._queue.unfinished_tasks

    def start(self) -> None:
        self._thread.start()

    def send(self, signal: Signal, job: Job) -> None:
        self._queue.put((signal, job))

    def stop(self) -> None:
        """Delivers what is queued, unless a receiver hangs."""
        self._queue.put(None)
        left = -1
        while self._thread.is_alive() and left != (left := self.backlog):
            self._thread.join(_DELIVERY_TIMEOUT)

    def _run(self) -> None:
        context, connections = clean_context(), SlotConnections()
        while delivery := self._queue.get():
            connections.check()
            try:
                context.copy().run(signals.send, *delivery)
            except BaseException:  # Nothing interrupts this thread, so a receiver raised it.
                logger.exception("A signal receiver raised for %s", delivery[1])
            connections.clean_up()
            self._queue.task_done()
        connections.close()
