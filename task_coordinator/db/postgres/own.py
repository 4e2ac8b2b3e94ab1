"""A connection that one of a processor's loops opened for itself.

Its session has the app's planner settings and a short lock timeout, and prepares every statement.
Behind a pooler it can keep neither, so each transaction begins with the settings instead.
"""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg

from task_coordinator.db.postgres.database import CHANNEL, Postgres, idle_limit

#: Seconds of silence after which a listener makes sure that it is still connected.
_PING_AFTER = 2.0


class OwnPostgres(Postgres):
    #: What each transaction begins with. It is empty on a direct connection.
    _preamble = ""
    _last_heard = 0.0

    def connect(self) -> None:
        super().connect()
        raw = self.connection.connection
        if not self._is_direct():
            self._preamble = _settings("SET LOCAL", "transaction_isolation")
            return
        self._preamble = ""
        with self.connection.wrap_database_errors:
            raw.execute(_settings("SET", "default_transaction_isolation"))
        raw.prepare_threshold = 0 if self._may_prepare() else None

    def run(self, statement: str, /, **params: Any) -> list[Any]:
        statement, params = self._translate(statement), self._adapt(params)
        with self.connection.wrap_database_errors:
            if not self._preamble:
                return self._cursor_for(statement).execute(statement, params).fetchall()
            if not self.connection.in_atomic_block:
                statement = self._preamble + statement
            with psycopg.ClientCursor(self.connection.connection) as cursor:
                cursor.execute(statement, params)
                while cursor.nextset():
                    pass
                return cursor.fetchall()

    run_prepared = run

    @contextmanager
    def transaction(self, savepoint: bool = False) -> Iterator[None]:
        needs_preamble = self._preamble and not self.connection.in_atomic_block
        with super().transaction(savepoint):
            if needs_preamble:
                with self.connection.wrap_database_errors:
                    self.connection.connection.execute(self._preamble)
            yield

    def listen(self, even_behind_a_pooler: bool) -> bool:
        # Behind a transaction pooler LISTEN succeeds, but other clients get the notices.
        if not even_behind_a_pooler and not self._is_direct():
            return False
        with self.connection.wrap_database_errors:
            self.connection.connection.execute(f"LISTEN {CHANNEL}")
        self._last_heard = time.monotonic()
        return True

    def receive(self, seconds: float) -> list[str]:
        raw = self.connection.connection
        with self.connection.wrap_database_errors:
            notices = raw.notifies(timeout=min(seconds, _PING_AFTER), stop_after=1)
            payloads = [notice.payload for notice in notices]
            if not payloads and time.monotonic() < self._last_heard + _PING_AFTER:
                return []
            if not payloads:
                raw.execute("SELECT 1")
        self._last_heard = time.monotonic()
        return payloads

    def cut(self) -> None:
        with suppress(AttributeError, OSError, psycopg.Error):
            descriptor = os.dup(self.connection.connection.pgconn.socket)
            with socket.socket(fileno=descriptor) as wire:
                wire.shutdown(socket.SHUT_RDWR)


def _settings(verb: str, isolation: str) -> str:
    values = {
        isolation: "read committed",
        # A queue's statistics are always stale, and every statement here has an index to follow.
        "enable_seqscan": "off",
        "enable_bitmapscan": "off",
        "enable_sort": "off",
        "enable_incremental_sort": "off",
        "plan_cache_mode": "force_generic_plan",
        "jit": "off",
        "lock_timeout": "200ms",
        "idle_in_transaction_session_timeout": idle_limit(),
    }
    return "".join(f"{verb} {name} = '{value}';" for name, value in values.items())
