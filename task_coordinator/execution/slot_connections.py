"""Keeps a slot's connections between jobs, and lets nothing else pass from one to the next."""

import contextvars
import time
from contextlib import suppress

from django.core.cache import caches
from django.db import connections

from task_coordinator.db import of_connection

#: Seconds between tests of a connection, which a firewall may have dropped without a word.
_TRUSTED_FOR = 1.0


def clean_context() -> contextvars.Context:
    """Each job runs in a copy of this, which resets the time zone, language and all variables."""
    context = contextvars.Context()
    context.run(caches.all)  # Create the caches once, or each job would connect to them anew.
    return context


class SlotConnections:
    """The connections of the thread that made it, which are put in autocommit mode."""

    def __init__(self) -> None:
        self._all = [(db.connection, db) for db in map(of_connection, connections.all())]
        self._trusted_until = 0.0
        for connection, _ in self._all:
            if not connection.settings_dict["AUTOCOMMIT"]:
                # Change a copy, since the site's own threads share the original.
                connection.settings_dict = {**connection.settings_dict, "AUTOCOMMIT": True}
        self.clean_up()

    def check(self) -> None:
        """Before a job: has Django test a doubtful connection, when the job first uses it."""
        now = time.monotonic()
        if not (is_trusted := now < self._trusted_until):
            self._trusted_until = now + _TRUSTED_FOR
        for connection, db in self._all:
            if connection.connection is not None:
                connection.health_check_enabled = True
                if connection.health_check_done and not (is_trusted and db.is_quiet()):
                    connection.health_check_done = False

    def clean_up(self, close_all: bool = False) -> bool:
        """After a job. Tells whether it left a transaction open, which is now rolled back."""
        left_open = False
        for connection, db in self._all:
            connection.queries_log.clear()
            if connection.connection is None and not connection.in_atomic_block:
                continue
            is_open = db.has_open_transaction()
            left_open |= is_open
            is_doubtful = is_open or connection.errors_occurred or not connection.autocommit
            # Give a pool's connection back, as it may have fewer than there are slots.
            if close_all or is_doubtful or connection.settings_dict["OPTIONS"].get("pool"):
                db.discard()
        return left_open

    def cancel_queries(self, by_signal: bool = False) -> None:
        """From another thread, since no exception reaches one that waits for the database."""
        for _, db in self._all:
            with suppress(Exception):
                db.cancel_query(by_signal)

    def close(self) -> None:
        self.clean_up(close_all=True)
