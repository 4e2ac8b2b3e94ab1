"""SQLite, for development and tests. It has one host and one writer, so it needs no row locks."""

from __future__ import annotations

import json
import re
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

from django.db.models import Q, QuerySet

from task_coordinator.db import batching, clock
from task_coordinator.db.base import Database, Params, with_placeholders
from task_coordinator.values import instants, processes
from task_coordinator.values.durations import LONGEST, MICROSECOND

#: Each PostgreSQL phrase that statements may use, and what SQLite says for it. The order matters.
_PHRASES = {
    r"FOR (NO KEY UPDATE|KEY SHARE)( SKIP LOCKED)?": "",
    r"= ANY\(ARRAY\(": "IN (SELECT * FROM (",
    r"= ANY\((:\w+)::\w+\[\]\)": r"IN (SELECT value FROM json_each(\1))",
    r"unnest\((:\w+)::\w+\[\]\) AS (\w+)\(value\)": r"json_each(\1) AS \2",
    r"(?s)LATERAL \(\s*SELECT .*?\sFROM (\w+)(.*)\) AS taken": (
        r"\1 AS taken ON taken.id IN (SELECT id FROM \1\2)"
    ),
    r"::\w+": "",
    r"IS NOT DISTINCT FROM": "IS",
    r"statement_timestamp\(\)": ":now",
    r"clock_timestamp\(\)": "CURRENT_TIMESTAMP",
    r"(:?\w+) \+ (:\w+) \* interval '1 microsecond'": r"task_coordinator_later(\1, \2)",
    r"date_trunc\('minute', (\w+)\)": r"substr(\1, 1, 16)",
    r"pg_column_size": "length",
    # The order in which a backward index scan found the rows.
    r"row_number\(\) OVER \(\)": "-id",
}
_LOOK_FOR_WRITES_EVERY = 0.05


class SQLite(Database):
    is_supported = sqlite3.sqlite_version_info >= (3, 35)

    _connection_with_functions: sqlite3.Connection | None = None
    _data_version: object = None

    def update_each(self, statement: str, rows: Sequence[Params]) -> list[Any]:
        with self.transaction():
            return self._run_each(statement, rows)

    def _run_each(self, statement: str, rows: Sequence[Params]) -> list[Any]:
        self._add_functions()
        # sqlite3 parses a column's text into a naive time, where it knows the column's type.
        return [
            tuple([v.replace(tzinfo=UTC) if isinstance(v, datetime) else v for v in row])
            for row in super()._run_each(statement, rows)
        ]

    def lock(self, statement: str, /, **params: Any) -> None:
        """The transaction is the lock. A needless write would wake every processor."""

    def _translate(self, statement: str) -> str:
        return _translate(statement)

    def _adapt(self, params: Params) -> Params:
        # The time is this host's, as SQLite's own clock tells only milliseconds.
        given = {**params, "now": clock.local_now(), "batch": batching.ROWS}
        return {name: self._value(value) for name, value in given.items()}

    def _value(self, value: Any) -> Any:
        if value is None or isinstance(value, int):  # The commonest, so they are tested first.
            return value
        if isinstance(value, datetime):
            return self.instant_to_store(value)
        if isinstance(value, timedelta):
            return value // MICROSECOND
        return json.dumps([*value]) if isinstance(value, list | set | dict) else value

    def _add_functions(self) -> None:
        self.connection.ensure_connection()
        if (raw := self.connection.connection) is not self._connection_with_functions:
            raw.create_function("task_coordinator_later", 2, _later)
            self._connection_with_functions = raw

    def instant_to_store(self, instant: datetime) -> str:
        return str(instant.astimezone(UTC).replace(tzinfo=None))

    def instant_as_read(self, value: datetime) -> datetime:
        return instants.for_users(value.replace(tzinfo=UTC))

    @contextmanager
    def transaction(self, savepoint: bool = False) -> Iterator[None]:
        """Takes the write lock first: a transaction that reads first fails if another writes."""
        connection = self.connection
        if connection.in_atomic_block:
            self.run("DELETE FROM task_coordinator_limit WHERE false")
        connection.ensure_connection()
        mode, connection.transaction_mode = connection.transaction_mode, "IMMEDIATE"
        try:
            with super().transaction(savepoint):
                yield
        finally:
            connection.transaction_mode = mode

    def lease_duration(self, setting: timedelta) -> timedelta:
        """One long write would block every heartbeat, so a lease lasts as long as its process."""
        return LONGEST

    def lease_has_ended(self, leases: QuerySet[Any]) -> Q:
        # List the dead, and not the living, as a processor can start at any moment.
        rows = leases.values_list("id", "pid", "process_started")
        return Q(id__in=[pk for pk, pid, started in rows if not processes.is_running(pid, started)])

    def receive(self, seconds: float) -> list[str]:
        """SQLite has no notices, but tells cheaply whether another connection has written."""
        time.sleep(min(seconds, _LOOK_FOR_WRITES_EVERY))
        before, self._data_version = self._data_version, self.run("PRAGMA data_version")
        return [] if before == self._data_version else [""]

    def is_quiet(self) -> bool:
        return True

    def has_open_transaction(self) -> bool:
        raw = self.connection.connection
        try:
            return bool(raw and raw.in_transaction) or super().has_open_transaction()
        except sqlite3.ProgrammingError:  # It was closed, and Django does not know.
            self.connection.errors_occurred = True
            return super().has_open_transaction()

    def cancel_query(self, by_signal: bool) -> None:
        if raw := self.connection.connection:
            raw.interrupt()


@lru_cache(maxsize=1024)
def _translate(statement: str) -> str:
    for phrase, replacement in _PHRASES.items():
        statement = re.sub(phrase, replacement, statement)
    return with_placeholders(statement)


def _later(instant: str, microseconds: int) -> str:
    """SQLite's own date arithmetic stops at milliseconds."""
    return str(datetime.fromisoformat(instant) + timedelta(microseconds=microseconds))
