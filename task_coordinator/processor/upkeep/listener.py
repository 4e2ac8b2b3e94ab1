"""Passes the cluster's wake-ups on to this processor's loops and workers."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from math import inf
from typing import Any

from django.db import connections

from task_coordinator.config.conf import conf
from task_coordinator.db import sessions
from task_coordinator.processor.runtime.loop import Chore
from task_coordinator.store import wakeups

logger = logging.getLogger("task_coordinator")

#: Seconds of silence after which the listener makes sure that it is still connected.
PING_AFTER = 2.0


class Listener(Chore):
    name = "listening for wake-ups"

    def __init__(self, using: str, relay: Callable[[str], None]) -> None:
        self._using, self._relay = using, relay
        self._listening_on: object = None
        self._echoes: dict[str, float] = {}

    def step(self) -> float:
        raw: Any = connections[self._using].connection
        if raw is not self._listening_on:
            if not conf().listen_database and not sessions.is_direct(raw):
                # Behind a transaction pooler LISTEN succeeds, and other clients get the notices.
                logger.info(
                    "The database is behind a pooler, so new jobs are found by polling."
                    " Set LISTEN_DATABASE to have them start at once."
                )
                connections[self._using].close()
                return inf
            raw.execute(f"LISTEN {wakeups.CHANNEL}")
            self._listening_on = raw
            self._relay(wakeups.EVERYTHING)
        wait = min(self._echoes.values(), default=inf) - time.monotonic()
        is_silent = not self._echoes
        for notice in raw.notifies(timeout=max(min(wait, PING_AFTER), 0), stop_after=1):
            is_silent = False
            for topic in notice.payload.split("\n"):
                self._relay(topic)
                # Its sender keeps quiet for a moment, so we look once more after that.
                self._echoes[topic] = time.monotonic() + wakeups.QUIET
        for topic in [topic for topic, at in self._echoes.items() if at <= time.monotonic()]:
            del self._echoes[topic]
            self._relay(topic)
        if is_silent:
            raw.execute("SELECT 1")
        return 0


class FileWatcher(Chore):
    """SQLite has no notices, but tells cheaply whether another connection has written."""

    name = "watching for writes"

    def __init__(self, using: str, relay: Callable[[str], None]) -> None:
        self._using, self._relay = using, relay
        self._version = None

    def step(self) -> float:
        with connections[self._using].cursor() as cursor:
            version = cursor.execute("PRAGMA data_version").fetchone()
        if version != self._version:
            self._version = version
            self._relay(wakeups.EVERYTHING)
        return 0.05
