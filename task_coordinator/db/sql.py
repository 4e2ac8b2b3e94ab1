"""Runs hand-written SQL on either database. It is for paths where the ORM costs too much."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import psycopg
from django.db import DatabaseError, OperationalError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.models import Model
from django.dispatch import receiver

from task_coordinator.db import batching, clock, errors, sessions


@dataclass(frozen=True, eq=False)
class Dialect:
    now: str
    _later: str
    _each: str
    _one_of: str
    _lateral: str
    size: str
    key_share: str
    skip_locked: str

    def later(self, instant: str, microseconds: str) -> str:
        return self._later.format(instant, microseconds)

    def each(self, parameter: str, kind: str) -> str:
        """A table, `each`, with a row for each `value` of a parameter made by `array`."""
        return self._each.format(parameter, kind)

    def one_of(self, subquery: str) -> str:
        """As IN, but with no join that the planner could get wrong."""
        return self._one_of.format(subquery)

    def lateral(self, table: str, columns: str, rest: str) -> str:
        """A table, `taken`, of a SELECT that refers to the table which it is joined to."""
        return self._lateral.format(table=table, columns=columns, rest=rest)

    def among(self, parameter: str, kind: str = "bigint") -> str:
        """As IN, for a parameter made by `array`."""
        return self.one_of(f"SELECT value FROM {self.each(parameter, kind)}")


POSTGRESQL = Dialect(
    now="COALESCE(%(now)s::timestamptz, statement_timestamp())",
    _later="{} + {} * interval '1 microsecond'",
    _each="unnest(%({})s::{}[]) AS each(value)",
    _one_of="= ANY(ARRAY({}))",
    _lateral="LATERAL (SELECT {columns} {rest}) AS taken",
    size="pg_column_size",
    key_share="FOR KEY SHARE",
    skip_locked="FOR NO KEY UPDATE SKIP LOCKED",
)
SQLITE = Dialect(
    now="%(now)s",
    _later="task_coordinator_later({}, {})",
    _each='json_each(%({})s) AS "each"',
    _one_of="IN ({})",
    _lateral="{table} AS taken ON taken.id IN (SELECT id {rest})",
    size="length",
    key_share="",
    skip_locked="",
)


def dialect(connection: BaseDatabaseWrapper) -> Dialect:
    return SQLITE if connection.vendor == "sqlite" else POSTGRESQL


def array(connection: BaseDatabaseWrapper, values: Sequence[int] | Sequence[str]) -> Any:
    if connection.vendor == "sqlite":
        return json.dumps(values)
    if values and isinstance(values[0], str):
        return list(values)
    # Several times quicker than psycopg's adapter for lists.
    return f"{{{json.dumps(values)[1:-1]}}}"


def run(
    connection: BaseDatabaseWrapper, statement: str, params: dict[str, Any], prepare: bool = False
) -> list[Any]:
    """The rows that a statement returns. `prepare` is for one whose plan cannot go stale."""
    params["now"], params["batch"] = clock.bound_now(connection), batching.ROWS
    session = sessions.own(connection)
    if session and session.preamble:
        if not connection.in_atomic_block:
            statement = session.preamble + statement
        with connection.wrap_database_errors:
            session.cursor.execute(statement, params)
            while session.cursor.nextset():
                pass
            return session.cursor.fetchall()
    if session:
        with connection.wrap_database_errors:
            return _cursor_for(connection, statement).execute(statement, params).fetchall()
    # Always through Django's cursor, which tests forbid where they must not reach the database.
    with connection.cursor() as cursor:
        if prepare and connection.vendor == "postgresql" and _may_prepare(connection):
            try:
                return _run_prepared(connection, statement, params)
            except DatabaseError as error:
                if errors.code(error) != errors.NO_PREPARED_STATEMENT:
                    raise
                sessions.stop_preparing(connection)
                if not connection.autocommit:
                    raise
        cursor.execute(statement, params)
        return list(cursor.fetchall())


def run_many(connection: BaseDatabaseWrapper, statement: str, rows: Iterable[Any]) -> int:
    """Runs a statement once for each row of parameters, and counts the rows that it changed."""
    rows = list(rows)
    if session := sessions.own(connection):
        with connection.wrap_database_errors:
            if len(rows) == 1:  # A pipeline would cost more than it saves.
                session.cursor.execute(statement, rows[0])
            else:
                session.cursor.executemany(statement, rows)
            return session.cursor.rowcount
    with connection.cursor() as cursor:
        cursor.executemany(statement, rows)
        return int(cursor.rowcount)


def update_each(using: str, model: type[Model], changes: Mapping[int, Mapping[str, Any]]) -> None:
    """Gives each row its own values. `bulk_update` takes a millisecond a row to do so."""
    connection = connections[using]
    quote = connection.ops.quote_name
    by_columns = defaultdict(list)
    for pk, values in changes.items():
        by_columns[tuple(values)].append((pk, values.values()))
    for columns, rows in by_columns.items():
        adapters = [adapter(connection, model, column) for column in columns]
        assignments = ", ".join(f"{quote(column)} = %s" for column in columns)
        run_many(
            connection,
            f"UPDATE {model._meta.db_table} SET {assignments} WHERE id = %s",
            (
                [*(adapt(value) for adapt, value in zip(adapters, values, strict=True)), pk]
                for pk, values in rows
            ),
        )


def adapter(connection: BaseDatabaseWrapper, model: type[Model], column: str) -> Any:
    field: Any = model._meta.get_field(column)
    return lambda value: field.get_db_prep_save(value, connection)


@contextmanager
def writing(using: str, savepoint: bool = False) -> Iterator[BaseDatabaseWrapper]:
    """A transaction that reads and then writes. Inside the caller's, it joins that one."""
    connection: Any = connections[using]
    session = None if connection.in_atomic_block else sessions.own(connection)
    if connection.vendor == "sqlite":
        if connection.in_atomic_block:  # The caller's is deferred, but a write waits for the lock.
            run(connection, "DELETE FROM task_coordinator_limit WHERE false", {})
        # A deferred transaction fails at once if another process writes before it does.
        connection.ensure_connection()
        mode, connection.transaction_mode = connection.transaction_mode, "IMMEDIATE"
    try:
        with transaction.atomic(using, savepoint=savepoint):
            if session and session.preamble:
                with connection.wrap_database_errors:
                    session.cursor.execute(session.preamble)
            yield connection
    finally:
        if connection.vendor == "sqlite":
            connection.transaction_mode = mode


@contextmanager
def unless_locked(using: str) -> Iterator[None]:
    """Inside a transaction: undoes the block, in place of waiting for another transaction."""
    connection = connections[using]
    if connection.vendor != "postgresql":
        yield
        return
    swap = "SELECT current_setting('lock_timeout'), set_config('lock_timeout', %(limit)s, true)"
    try:
        with transaction.atomic(using):
            [(before, _)] = run(connection, swap, {"limit": "1ms"})
            yield
            run(connection, swap, {"limit": before})
    except OperationalError as error:
        # PostgreSQL can report a lock timeout as a cancelled query, if the lock came just then.
        is_cancelled = errors.code(error) == errors.QUERY_CANCELLED
        if errors.kind(error) is not errors.Kind.CONTENTION and not is_cancelled:
            raise


@receiver(connection_created)
def _teach_sqlite(connection: BaseDatabaseWrapper, **_: object) -> None:
    """SQLite's own date arithmetic stops at milliseconds."""

    def later(instant: str, microseconds: int) -> str:
        return str(datetime.fromisoformat(instant) + timedelta(microseconds=microseconds))

    if connection.vendor == "sqlite":
        connection.connection.create_function("task_coordinator_later", 2, later)


def _may_prepare(connection: BaseDatabaseWrapper) -> bool:
    connection.validate_no_broken_transaction()
    with connection.wrap_database_errors:
        return sessions.may_prepare(connection)


def _run_prepared(connection: Any, statement: str, params: dict[str, Any]) -> list[Any]:
    """On a caller's connection, where Django has turned preparing off."""
    raw, cursor = connection.connection, _cursor_for(connection, statement)
    threshold, raw.prepare_threshold = raw.prepare_threshold, 0
    try:
        # Inside Django's wrapper, so that its query log and its hooks see the statement.
        wrap = connection.make_debug_cursor if connection.queries_logged else connection.make_cursor
        wrap(cursor).execute(statement, params)
    finally:
        raw.prepare_threshold = threshold
    return cursor.fetchall()


def _cursor_for(connection: BaseDatabaseWrapper, statement: str) -> psycopg.Cursor[Any]:
    """psycopg keeps a statement's adapters only while one cursor runs it again and again."""
    cursors = vars(connection).setdefault("task_coordinator_cursors", {})
    cursor: psycopg.Cursor[Any] | None = cursors.get(statement)
    if cursor is None or cursor.connection is not connection.connection:
        cursor = cursors[statement] = psycopg.Cursor(connection.connection)
        cursor.format = psycopg.pq.Format.BINARY
    return cursor
