"""A connection that the site opened: a view's, or a handler's.

Behind a transaction-mode pooler, session settings and prepared statements would leak to other
clients. So they are used only on a connection that goes straight to the server.
"""

from __future__ import annotations

import select
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import repeat
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from django.db import DatabaseError, OperationalError, transaction
from django.db.models import Model
from psycopg.pq import TransactionStatus
from psycopg.sql import SQL, Identifier

from task_coordinator.config.conf import conf
from task_coordinator.db import clock, errors
from task_coordinator.db.base import Columns, Database, Params, SnapshotHolder, Updated
from task_coordinator.db.postgres import catalog, statements
from task_coordinator.values import instants

CHANNEL = "task_coordinator"
#: COPY takes two more round trips than INSERT.
_FEWEST_COPIED = 10
_SHUNNED_PLANS = ("seqscan", "bitmapscan", "sort", "incremental_sort", "hashjoin", "mergejoin")


@dataclass
class _Session:
    """What has been found out about one of psycopg's connections. None is for not yet asked."""

    is_direct: bool | None = None
    keeps_snapshots: bool | None = None
    loses_prepared_statements: bool = False
    ends_queries_with_process: bool = False


_sessions: WeakKeyDictionary[psycopg.Connection[Any], _Session] = WeakKeyDictionary()


class Postgres(Database):
    is_supported = True
    size_function = "pg_column_size"

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self._cursors: dict[str, psycopg.Cursor[Any]] = {}

    # Statements

    def run_prepared(self, statement: str, /, **params: Any) -> list[Any]:
        # Open Django's cursor first, since that is what a test case forbids.
        with self.connection.cursor():
            self.connection.validate_no_broken_transaction()
        if self._may_prepare():
            try:
                return self._run_prepared(self._translate(statement), self._adapt(params))
            except DatabaseError as error:
                if errors.code(error) != errors.NO_PREPARED_STATEMENT:
                    raise
                self._session.loses_prepared_statements = True
                if not self.connection.autocommit:
                    raise
        return self.run(statement, **params)

    def update_each(self, statement: str, rows: Sequence[Params]) -> list[Any]:
        if not rows:
            return []
        if for_all := statements.for_rows(statement, rows):
            return self.run(for_all[0], **for_all[1])
        with self.transaction():
            return [returned for row in rows for returned in self.update_each(statement, [row])]

    def update_each_and_run(
        self, update: str, rows: Sequence[Params], statement: str, params: Params
    ) -> tuple[Updated, list[Any]]:
        if not (for_all := statements.for_rows(update, rows)):
            return super().update_each_and_run(update, rows, statement, params)
        update, each = for_all
        returned = self.run(statements.in_one_round_trip(update, statement), **params, **each)
        first, *_, count, any_true = returned[0]
        return Updated(count, any_true), [] if first is None else returned

    def now(self) -> datetime:
        if clock.ahead:
            return clock.local_now()
        [(now,)] = self.run("SELECT statement_timestamp()")
        return instants.aware(now)

    def _translate(self, statement: str) -> str:
        return statements.translate(statement, bool(clock.ahead))

    def _adapt(self, params: Params) -> Params:
        return statements.adapt(params)

    def _run_prepared(self, statement: str, params: Params) -> list[Any]:
        """Turns preparing on for one statement. Without that, schedule() is 26% slower."""
        connection, cursor = self.connection, self._cursor_for(statement)
        # Use Django's wrapper, so that its query log and its hooks see the statement.
        wrap = connection.make_debug_cursor if connection.queries_logged else connection.make_cursor
        raw = connection.connection
        threshold, raw.prepare_threshold = raw.prepare_threshold, 0
        try:
            wrap(cursor).execute(statement, params)
        finally:
            raw.prepare_threshold = threshold
        return cursor.fetchall()

    def _cursor_for(self, statement: str) -> psycopg.Cursor[Any]:
        """A cursor keeps its last statement's adapters, which makes a drain 14% faster."""
        cursor = self._cursors.get(statement)
        if cursor is None or cursor.connection is not self.connection.connection:
            cursor = self._cursors[statement] = psycopg.Cursor(self.connection.connection)
            cursor.format = psycopg.pq.Format.BINARY
        return cursor

    def _may_prepare(self) -> bool:
        options = self.connection.settings_dict["OPTIONS"]
        # A pool's reset may run DISCARD ALL, which drops prepared statements unknown to psycopg.
        is_reset = isinstance(pool := options.get("pool"), dict) and pool.get("reset")
        if is_reset or options.get("prepare_threshold", 0) is None:
            return False
        return self._is_direct() and not self._session.loses_prepared_statements

    def _is_direct(self) -> bool:
        """A pooler gives its client a made-up process id, which the server then contradicts."""
        session, raw = self._session, self.connection.connection
        if session.is_direct is None:
            with self.connection.wrap_database_errors:
                row = raw.execute("SELECT pg_backend_pid()").fetchone()
            session.is_direct = row == (raw.info.backend_pid,)
        return session.is_direct

    @property
    def _session(self) -> _Session:
        raw = self.connection.connection
        return _sessions.get(raw) or _sessions.setdefault(raw, _Session())

    # New rows

    def insert(self, model: type[Model], columns: Columns, count: int) -> list[int]:
        if count < _FEWEST_COPIED or not (ids := self.reserve_ids(model, count)):
            return super().insert(model, columns, count)
        values = [v if isinstance(v, list) else repeat(str(v), count) for v in columns.values()]
        statement = f"COPY {model._meta.db_table} (id, {', '.join(columns)}) FROM STDIN"
        with (
            self.connection.cursor() as cursor,
            self.connection.wrap_database_errors,
            cursor.copy(statement) as copy,
        ):
            for row in zip(ids, *values, strict=True):
                copy.write_row(row)
        return ids

    def reserve_ids(self, model: type[Model], count: int) -> list[int] | None:
        [(ids,)] = self.run(catalog.RESERVE_IDS, table=model._meta.db_table, count=count)
        return [*map(int, ids.split())] if ids else None

    # Transactions

    @contextmanager
    def unless_locked(self) -> Iterator[None]:
        swap = "SELECT current_setting('lock_timeout'), set_config('lock_timeout', :limit, true)"
        try:
            with transaction.atomic(self.alias):
                [(before, _)] = self.run(swap, limit="1ms")
                yield
                self.run(swap, limit=before)
        except OperationalError as error:
            # PostgreSQL can report a lock timeout as a cancelled query, if the lock came just then.
            is_cancelled = errors.code(error) == errors.QUERY_CANCELLED
            if errors.kind(error) is not errors.ErrorKind.CONTENTION and not is_cancelled:
                raise

    @contextmanager
    def following_indexes(self) -> Iterator[None]:
        names = ["jit", *(f"enable_{plan}" for plan in _SHUNNED_PLANS)]
        with transaction.atomic(self.alias):
            self.run("SELECT " + ", ".join(f"set_config('{name}', 'off', true)" for name in names))
            yield
            # Roll back, as nothing else ends the settings inside a caller's transaction.
            transaction.set_rollback(True, self.alias)

    def keeps_snapshots(self) -> bool:
        if self.connection.in_atomic_block:
            return False
        self.connection.ensure_connection()
        if (answer := self._session.keeps_snapshots) is None:
            # Ask the server, as the level may come from OPTIONS or from its own settings.
            with transaction.atomic(self.alias):
                [(level,)] = self.run("SHOW transaction_isolation")
            answer = self._session.keeps_snapshots = not level.startswith("read ")
        return answer

    def update_before_commit(self, updates: Mapping[str, Params]) -> list[Any]:
        if self.connection.savepoint_ids:  # The transaction is a test's, so its settings stay.
            return super().update_before_commit(updates)
        self.run_prepared(catalog.BEFORE_COMMIT, limit=idle_limit())
        return [self.run_prepared(update, **row) for update, row in updates.items()][-1]

    def snapshot_holders(self) -> list[SnapshotHolder]:
        return [*map(SnapshotHolder._make, self.run(catalog.SNAPSHOT_HOLDERS))]

    def uptime(self) -> timedelta:
        uptime: timedelta = self.run("SELECT now() - pg_postmaster_start_time()")[0][0]
        return uptime

    # Wake-ups

    def notify(self, payload: str) -> None:
        if (raw := self.connection.connection) is not None:
            with self.connection.wrap_database_errors:
                raw.execute(_notify(payload))

    def own_options(self, role: str) -> dict[str, Any]:
        options = super().own_options(role)
        for name in ("pool", "isolation_level", "server_side_binding", "cursor_factory"):
            options.pop(name, None)
        return {"connect_timeout": 5, **options, "application_name": f"task_coordinator {role}"}

    # The connections of handlers

    def is_quiet(self) -> bool:
        """A server that closes a connection says so, which makes its socket readable."""
        if (raw := self.connection.connection).closed:
            return False
        poll = select.poll()
        poll.register(raw.pgconn.socket, select.POLLIN)
        return not poll.poll(0)

    def has_open_transaction(self) -> bool:
        return (
            self._status() not in (None, TransactionStatus.IDLE) or self.connection.in_atomic_block
        )

    def has_failed_transaction(self) -> bool:
        return self._status() == TransactionStatus.INERROR or super().has_failed_transaction()

    def cancel_query(self, by_signal: bool) -> None:
        # Send no needless request: it could arrive late, and cancel a query of a `finally` block.
        # After a signal, psycopg sends its own.
        if by_signal or self._status() != TransactionStatus.ACTIVE:
            return
        connection, raw, has_ended = self.connection, self.connection.connection, threading.Event()

        def request() -> None:
            with suppress(psycopg.Error):
                raw.cancel_safe(timeout=2)
            has_ended.set()

        def hold_back(execute: Callable[..., Any], *query: Any) -> Any:
            """The next query waits for the request to end, as PostgreSQL signals twice."""
            connection.execute_wrappers.remove(hold_back)
            has_ended.wait(2)
            return execute(*query)

        connection.execute_wrappers.insert(0, hold_back)
        threading.Thread(target=request, daemon=True).start()

    def end_queries_with_process(self) -> None:
        session, raw = self._session, self.connection.connection
        if not session.ends_queries_with_process:
            session.ends_queries_with_process = True
            # A server on Windows refuses the setting.
            with suppress(psycopg.errors.InvalidParameterValue), raw.transaction():
                if self._is_direct():
                    raw.execute("SET client_connection_check_interval = '200ms'")

    def _status(self) -> int | None:
        raw = self.connection.connection
        return None if raw is None or raw.closed else int(raw.pgconn.transaction_status)


def idle_limit() -> str:
    """How long a frozen process may hold row locks."""
    return f"{conf().lease.total_seconds() * 1000:.0f}ms"


@lru_cache(maxsize=1024)
def _notify(payload: str) -> bytes:
    return SQL("NOTIFY {}, {}").format(Identifier(CHANNEL), payload).as_bytes(None)
