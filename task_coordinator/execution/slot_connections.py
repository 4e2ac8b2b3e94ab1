"""Keeps a slot's connections between jobs, and lets nothing else pass from one to the next."""

import contextvars
import select
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psycopg
from django.core.cache import caches
from django.db import Error, connections

#: Seconds between tests of a connection, which a firewall may have dropped without a word.
_TRUSTED_FOR = 1.0
_IDLE, _ACTIVE = psycopg.pq.TransactionStatus.IDLE, psycopg.pq.TransactionStatus.ACTIVE


def clean_context() -> contextvars.Context:
    """Each job runs in a copy of this, which resets the time zone, language and all variables."""
    context = contextvars.Context()
    context.run(caches.all)  # Or each job would connect to each cache anew.
    return context


class SlotConnections:
    """The connections of the thread that made it, which are put in autocommit mode."""

    def __init__(self) -> None:
        self._all: list[Any] = [*connections.all()]
        self._trusted_until = 0.0
        for connection in self._all:
            if not connection.settings_dict["AUTOCOMMIT"]:
                # A copy, since the site's own threads share the original.
                connection.settings_dict = {**connection.settings_dict, "AUTOCOMMIT": True}
        self.tidy()

    def check(self) -> None:
        """Before a job: has Django test a doubtful connection, when the job first uses it."""
        now = time.monotonic()
        if not (is_trusted := now < self._trusted_until):
            self._trusted_until = now + _TRUSTED_FOR
        for connection in self._all:
            if connection.connection is not None:
                connection.health_check_enabled = True
                if connection.health_check_done and not (is_trusted and _is_quiet(connection)):
                    connection.health_check_done = False

    def tidy(self, distrust: bool = False) -> bool:
        """After a job. Tells whether it left a transaction open, which is now rolled back."""
        left_open = False
        for connection in self._all:
            connection.queries_log.clear()
            if connection.connection is None and not connection.in_atomic_block:
                continue
            is_open = _in_transaction(connection)
            left_open |= is_open
            is_changed = connection.autocommit != connection.settings_dict["AUTOCOMMIT"]
            # A pool may have fewer connections than there are slots.
            is_borrowed = connection.settings_dict["OPTIONS"].get("pool")
            if distrust or is_open or is_changed or is_borrowed or connection.errors_occurred:
                _discard(connection)
        return left_open

    def cancel_queries(self, by_signal: bool = False) -> None:
        """From another thread, and at once: no exception reaches one that waits for the database.

        A needless request could arrive late, and cancel a query of the handler's `finally` block.
        So none is sent for an idle connection, or where a signal makes psycopg send its own.
        """
        for connection in self._all:
            raw = connection.connection
            with suppress(Exception):
                if isinstance(raw, psycopg.Connection):
                    if not by_signal and raw.pgconn.transaction_status == _ACTIVE:
                        _cancel_query(connection, raw)
                elif raw is not None and connection.vendor == "sqlite":
                    raw.interrupt()

    def close(self) -> None:
        self.tidy(distrust=True)


def _cancel_query(connection: Any, raw: psycopg.Connection[Any]) -> None:
    """The next query waits for the request to end, as PostgreSQL signals its backend twice."""
    has_ended = threading.Event()

    def request() -> None:
        with suppress(psycopg.Error):
            raw.cancel_safe(timeout=2)
        has_ended.set()

    def hold_back(execute: Callable[..., Any], *query: Any) -> Any:
        connection.execute_wrappers.remove(hold_back)
        has_ended.wait(2)
        return execute(*query)

    connection.execute_wrappers.insert(0, hold_back)
    threading.Thread(target=request, daemon=True).start()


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
        try:
            is_open = getattr(raw, "in_transaction", False)
        except sqlite3.ProgrammingError:  # It was closed behind Django's back.
            is_open, connection.errors_occurred = False, True
    return bool(is_open or connection.in_atomic_block)


def _discard(connection: Any) -> None:
    # Django keeps a connection that is closed inside atomic() unusable until the block ends.
    connection.in_atomic_block = connection.closed_in_transaction = False
    connection.needs_rollback = False
    with suppress(Error):
        connection.close()
