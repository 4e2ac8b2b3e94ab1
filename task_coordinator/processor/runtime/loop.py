"""The one shape of background work: a thread with a connection of its own, which runs chores.

Nothing that the database does ends a loop. After a lock timeout it tries the step again at once.
After an outage it reconnects. If the database refuses a step, that chore alone waits, and the cause
is reported. A step that hangs on the network has its socket cut by another thread.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf

from django.db import Error, connections

from task_coordinator.db import errors, own_database
from task_coordinator.processor.runtime.chore import Chore
from task_coordinator.processor.runtime.signal_thread import SignalThread
from task_coordinator.processor.runtime.threads import new_thread
from task_coordinator.processor.runtime.waker import Waker
from task_coordinator.store import announcements

logger = logging.getLogger("task_coordinator")


class Loop:
    def __init__(
        self,
        using: str,
        role: str,
        chores: Sequence[Chore],
        signal_thread: SignalThread,
        step_timeout: float,
        waker: Waker | None = None,
    ) -> None:
        self.using, self.role, self.chores = using, role, chores
        self.signal_thread = signal_thread
        self.waker = waker or Waker()
        #: Set by a fault in this app's own code.
        self.has_died = False
        self._step_timeout = step_timeout
        #: Since the last step that reached the database: how many were cut, and how many failed.
        self._cuts = self._outages = 0
        #: For each chore whose last step was refused, a sentence that says why.
        self._refusals: dict[Chore, str] = {}
        self._busy_since = inf
        self._is_stopping = False
        self._cut: Callable[[], None] = lambda: None
        self._thread = new_thread(role, self._run)

    def start(self) -> None:
        self._thread.start()

    def stop(self, at_once: bool = False) -> None:
        """Waits for the step under way, for as long as a step may take, unless `at_once`."""
        self._is_stopping = True
        self.waker.wake()
        deadline = time.monotonic() + self._step_timeout
        while self._thread.is_alive() and time.monotonic() < deadline:
            if at_once:
                self._cut()
            self._thread.join(0.05)
        if not self._thread.is_alive():
            self.waker.close()

    def cut_if_stalled(self, now: float) -> None:
        """From another thread. TCP's own timeouts do not notice a proxy that drops packets."""
        # Double the timeout each time, so that a step which is only slow gets through in the end.
        if now - self._busy_since > self._step_timeout * 2 ** min(self._cuts, 4):
            self._busy_since, self._cuts = now, self._cuts + 1
            self._cut()

    @property
    def is_healthy(self) -> bool:
        return not (self.has_died or self._cuts or self._outages or self._refusals)

    @property
    def is_database_away(self) -> bool:
        return bool(self._outages)

    @property
    def faults(self) -> list[str]:
        """Safe to read from any thread."""
        found = [*self._refusals.values(), *(chore.fault for chore in self.chores)]
        return [fault for fault in found if fault]

    def _run(self) -> None:
        try:
            self._db = own_database(self.using, self.role)
            connections[self.using], self._cut = self._db.connection, self._db.cut
            announcements.delivery.send = self.signal_thread.send
            self._run_chores()
        except BaseException:
            self.has_died = True
            logger.exception("The %s has died", self.role)
        finally:
            with suppress(Error):
                connections.close_all()

    def _run_chores(self) -> None:
        due = dict.fromkeys(self.chores, 0.0)
        while not self._is_stopping:
            for chore, at in due.items():
                if at <= time.monotonic():
                    due[chore] = self._take_step(chore, chore.step) + time.monotonic()
            if topics := self.waker.wait(min(due.values()) - time.monotonic()):
                for chore in due:
                    # A wake-up does not cut short the wait after an error.
                    if chore.on_wakeup(topics) and not (self._outages or chore in self._refusals):
                        due[chore] = 0
        for chore in self.chores:
            if chore.finishes:
                self._take_step(chore, chore.finish)

    def _take_step(self, chore: Chore, step: Callable[[], float]) -> float:
        connection = self._db.connection
        self._busy_since = time.monotonic()
        try:
            if connection.connection is None:
                self._db.connect()
            wait = step()
        except Error as error:
            chore.on_error()
            return self._after_error(chore, error)
        finally:
            self._busy_since = inf
            connection.queries_log.clear()
        if self._outages:
            logger.info("The %s has reached the database again", self.role)
        self._cuts = self._outages = 0
        self._refusals.pop(chore, None)
        return wait

    def _after_error(self, chore: Chore, error: Error) -> float:
        """Returns how long to wait before trying again."""
        kind, is_open = errors.kind(error), self._db.connection.connection is not None
        if kind is errors.ErrorKind.CONTENTION:
            return 0.01
        if kind is errors.ErrorKind.REFUSAL and is_open:
            self._refusals[chore] = report_refusal(chore.name, error, self._refusals.get(chore))
            self._cuts = self._outages = 0
            return chore.wait_after_refusal
        if not self._outages and not self._is_stopping:
            cause = errors.summary(error)
            logger.warning("The %s cannot use the database, and keeps trying: %s", self.role, cause)
        self._outages += 1
        # Reconnect, which also leaves a server that a failover has made read-only.
        with suppress(Error):
            self._db.connection.close()
        return float(min(0.02 * 2 ** min(self._outages, 6), 1, self._step_timeout / 4))


def report_refusal(what: str, error: Error, last_report: str | None) -> str:
    """Returns a sentence for `jobstatus`, and logs it unless it repeats the last."""
    fault = f"The database refuses the {what}: {errors.summary(error)}."
    if fault != last_report:
        logger.error("%s It keeps trying.", fault)
    return fault
