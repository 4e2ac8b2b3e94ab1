"""The one shape of background work: a thread with a connection of its own, which takes steps."""

from __future__ import annotations

import logging
import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from math import inf

import psycopg
from django.db import Error, connections

from task_coordinator.config.conf import conf
from task_coordinator.db import errors, sessions
from task_coordinator.processor.runtime.signal_thread import SignalThread
from task_coordinator.processor.runtime.threads import new_thread
from task_coordinator.processor.runtime.waker import Waker
from task_coordinator.store import announcements, wakeups

logger = logging.getLogger("task_coordinator")


class Chore:
    """Safe to run in every processor at once, and to break off at any statement."""

    #: What it does, for a sentence such as "The database refuses the pruning".
    name: str
    #: The wake-up that brings its next step forward. With none, it keeps to its own time.
    topic: str | None = None
    #: The seconds until its next step, after the database has refused one.
    wait_after_refusal = 1.0

    @property
    def fault(self) -> str:
        """A sentence on what it keeps failing to do, while it goes on with the rest."""
        return ""

    def step(self) -> float:
        """Does a bounded piece of work, and returns the seconds until the next."""
        raise NotImplementedError

    def hear(self, topics: set[str]) -> bool:
        return self.topic is not None and not topics.isdisjoint((self.topic, wakeups.EVERYTHING))

    def on_error(self) -> None:
        """Its step met a database error, and may or may not have committed."""

    def finish(self) -> None:
        """A last step, when the loop is told to stop."""


def retry_locked(since: float) -> float:
    """The seconds until the next try at rows that another transaction has held since that time."""
    return min(max((time.monotonic() - since) / 2, 0.01), conf().poll_interval.total_seconds(), 1)


class Loop:
    def __init__(
        self,
        using: str,
        role: str,
        chores: Sequence[Chore],
        signal_thread: SignalThread,
        patience: float,
        waker: Waker | None = None,
    ) -> None:
        self.using, self.role, self.chores, self.signal_thread = using, role, chores, signal_thread
        self.waker = waker or Waker()
        #: Set by a fault of our own. Nothing that the database does ends a loop.
        self.has_died = False
        self._patience = patience
        self._cuts = self._errors = 0
        #: For each chore whose last step was refused, a sentence that says why.
        self._refusals: dict[Chore, str] = {}
        self._busy_since = inf
        self._is_stopping = False
        self._thread = new_thread(role, self._run)

    def start(self) -> None:
        self._thread.start()

    def stop(self, at_once: bool = False) -> None:
        """Waits for the step under way, for as long as a step may take, unless `at_once`."""
        self._is_stopping = True
        self.waker.wake()
        deadline = time.monotonic() + self._patience
        while self._thread.is_alive() and time.monotonic() < deadline:
            if at_once:
                self._cut()
            self._thread.join(0.05)
        if not self._thread.is_alive():
            self.waker.close()

    def cut_if_stalled(self, now: float) -> None:
        """From another thread. A proxy that drops packets defeats TCP's own timeouts."""
        # Patience grows, so that a step which is only slow gets through in the end.
        if now - self._busy_since > self._patience * 2 ** min(self._cuts, 4):
            self._busy_since, self._cuts = now, self._cuts + 1
            self._cut()

    @property
    def is_healthy(self) -> bool:
        return not (self.has_died or self._cuts or self._errors or self._refusals)

    @property
    def faults(self) -> list[str]:
        """Safe to read from any thread."""
        found = [*self._refusals.values(), *(chore.fault for chore in self.chores)]
        return [fault for fault in found if fault]

    @property
    def is_failing(self) -> bool:
        return bool(self._errors)

    def _cut(self) -> None:
        with suppress(AttributeError, OSError, psycopg.Error):
            descriptor = os.dup(self._connection.connection.pgconn.socket)
            with socket.socket(fileno=descriptor) as wire:
                wire.shutdown(socket.SHUT_RDWR)

    def _run(self) -> None:
        try:
            self._connection = sessions.take_over(self.using, self.role)
            announcements.delivery.send = self.signal_thread.send
            due = dict.fromkeys(self.chores, 0.0)
            while not self._is_stopping:
                for chore, at in due.items():
                    if at <= time.monotonic():
                        due[chore] = self._take_step(chore) + time.monotonic()
                if topics := self.waker.wait(min(due.values()) - time.monotonic()):
                    for chore in due:
                        if chore.hear(topics) and not self._errors and chore not in self._refusals:
                            due[chore] = 0
            for chore in self.chores:
                if type(chore).finish is not Chore.finish:
                    self._take_step(chore, is_last=True)
        except BaseException:
            self.has_died = True
            logger.exception("The %s has died", self.role)
        finally:
            with suppress(Error):
                connections.close_all()

    def _take_step(self, chore: Chore, is_last: bool = False) -> float:
        connection = self._connection
        self._busy_since = time.monotonic()
        try:
            if connection.connection is None:
                sessions.connect(connection)
            wait = chore.finish() if is_last else chore.step()  # type: ignore[func-returns-value]
        except (Error, psycopg.Error) as error:
            chore.on_error()
            return self._recover(chore, error)
        finally:
            self._busy_since = inf
            connection.queries_log.clear()
        if self._errors:
            logger.info("The %s has reached the database again", self.role)
        self._cuts = self._errors = 0
        self._refusals.pop(chore, None)
        return wait or 0

    def _recover(self, chore: Chore, error: Exception) -> float:
        """Returns how long to wait before trying again."""
        kind, is_open = errors.kind(error), self._connection.connection is not None
        if kind is errors.Kind.CONTENTION:
            return 0.01
        if kind is errors.Kind.REFUSAL and is_open:
            fault = f"The database refuses the {chore.name}: {errors.summary(error)}."
            if self._refusals.get(chore) != fault:
                logger.error("%s It keeps trying.", fault)
            self._refusals[chore], self._cuts, self._errors = fault, 0, 0
            return chore.wait_after_refusal
        if not self._errors and not self._is_stopping:
            cause = " ".join(str(error).split())[:300]
            logger.warning("The %s cannot use the database, and keeps trying: %s", self.role, cause)
        self._errors += 1
        # A new connection also leaves a server that a failover has made read-only.
        with suppress(Error):
            self._connection.close()
        return float(min(0.02 * 2 ** min(self._errors, 6), 1, self._patience / 4))
