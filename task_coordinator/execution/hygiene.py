"""Keeps a slot's connections between jobs, and lets nothing else pass from one to the next."""

import contextvars
import select
import time
from contextlib import suppress
from typing import Any

import psycopg
from django.core.cache import caches
from django.db import Error, connections

#: After this many idle seconds, a firewall may have dropped a connection without a word.
_TRUSTED_FOR = 1.0
_IDLE = psycopg.pq.TransactionStatus.IDLE


def clean_context() -> contextvars.Context:
    """Each job runs in a copy of this, which resets the time zone, language and all variables."""
    context = contextvars.Context()
    context.run(caches.all)  # Or each job would connect to each cache anew.
    return context


class Connections:
    """The connections of the thread that made it."""

    def __init__(self) -> None:
        self._all: list[Any] = [*connections.all()]
        self._last_used = 0.0

    def check(self) -> None:
        """Before a job: has Django test a doubtful connection, when the job first uses it."""
        for connection in self._all:
            if connection.connection is not None:
                is_recent = time.monotonic() - self._last_used < _TRUSTED_FOR
                connection.health_check_enabled = True
                connection.health_check_done = is_recent and _is_quiet(connection)

    def tidy(self, distrust: bool = False) -> bool:
        """After a job. Tells whether it left a transaction open, which is now rolled back."""
        left_open = False
        for connection in self._all:
            if connection.connection is None and not connection.in_atomic_block:
                continue
            self._last_used = time.monotonic()
            connection.queries_log.clear()
            is_open = _in_transaction(connection)
            left_open |= is_open
            is_changed = connection.autocommit != connection.settings_dict["AUTOCOMMIT"]
            # A pool may have fewer connections than there are slots.
            is_borrowed = "pool" in connection.settings_dict["OPTIONS"]
            if distrust or is_open or is_changed or is_borrowed or connection.errors_occurred:
                _discard(connection)
        return left_open

    def cancel_queries(self) -> None:
        """From another thread: no exception reaches one that waits for the database."""
        for connection in self._all:
            raw = connection.connection
            with suppress(Exception):
                if isinstance(raw, psycopg.Connection):
                    raw.cancel_safe(timeout=2)
                elif raw is not None and connection.vendor == "sqlite":
                    raw.interrupt()

    def close(self) -> None:
        self.tidy(distrust=True)


def _is_quiet(connection: Any) -> bool:
    """A server that closes a connection says so, which makes its socket readable."""
    if not isinstance(raw := connection.connection, psycopg.Connection):
        return bool(connection.vendor == "sqlite")
    if raw.closed:
        return False
    poll = select.poll()
    poll.register(raw.pgconn.socket, select.POLLIN)
    return not poll.poll(0)


def _in_transaction(connection: Any) -> bool:
    raw = connection.connection
    if isinstance(raw, psycopg.Connection):
        is_open = not raw.closed and raw.pgconn.transaction_status != _IDLE
    else:
        is_open = getattr(raw, "in_transaction", False)
    return bool(is_open or connection.in_atomic_block)


def _discard(connection: Any) -> None:
    # Django keeps a connection that is closed inside atomic() unusable until the block ends.
    connection.in_atomic_block = connection.closed_in_transaction = False
    connection.needs_rollback = False
    with suppress(Error):
        connection.close()
