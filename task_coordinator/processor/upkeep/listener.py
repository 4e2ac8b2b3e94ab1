"""Passes the cluster's wake-ups on to this processor's loops and workers."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from math import inf

from task_coordinator.config.conf import conf
from task_coordinator.db import database
from task_coordinator.processor.runtime.chore import Chore
from task_coordinator.store import wakeups

logger = logging.getLogger("task_coordinator")

#: Seconds after which a step counts as stalled. It waits half as long for a notice.
STEP_TIMEOUT = 4.0


class Listener(Chore):
    name = "listening for wake-ups"

    def __init__(self, using: str, relay: Callable[[str], None]) -> None:
        self._using, self._relay = using, relay
        self._listening_on: object = None
        #: A sender repeats no topic for a moment, so each is relayed once more, at this time.
        self._repeats: dict[str, float] = {}

    def step(self) -> float:
        db = database(self._using)
        if db.connection.connection is not self._listening_on:
            if not db.listen(even_behind_a_pooler=bool(conf().listen_database)):
                logger.info(
                    "The database is behind a pooler, so new jobs are found by polling."
                    " Set LISTEN_DATABASE to have them start at once."
                )
                db.connection.close()
                return inf
            self._listening_on = db.connection.connection
            self._relay(wakeups.EVERYTHING)  # For what was sent while nobody listened.
        wait = min(self._repeats.values(), default=inf) - time.monotonic()
        for payload in db.receive(max(min(wait, STEP_TIMEOUT / 2), 0)):
            for topic in wakeups.topics_of(payload):
                self._relay(topic)
                if payload:
                    self._repeats[topic] = time.monotonic() + wakeups.QUIET
        for topic in [topic for topic, at in self._repeats.items() if at <= time.monotonic()]:
            del self._repeats[topic]
            self._relay(topic)
        return 0
