"""What the app asks of a database."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime, timedelta
from itertools import chain
from typing import Any, NamedTuple, TypeAlias, TypeVar

from django.db import Error, transaction
from django.db.models import Model, Q, QuerySet
from django.db.models.functions import Now

from task_coordinator.db import batching, clock

M = TypeVar("M", bound=Model)
Params: TypeAlias = dict[str, Any]
Columns: TypeAlias = Mapping[str, Any]

_PARAMETER = re.compile(r"(?<!:):([a-z_]+)")


def with_placeholders(statement: str) -> str:
    """Turns psql's `:name` into the form that Django's cursors take."""
    return _PARAMETER.sub(r"%(\1)s", statement)


class Updated(NamedTuple):
    """What an UPDATE that returns one boolean did."""

    rows: int
    any_true: bool

    @classmethod
    def of(cls, returned: Sequence[tuple[bool]]) -> Updated:
        return cls(len(returned), any(flag for (flag,) in returned))


class SnapshotHolder(NamedTuple):
    """A transaction that keeps the database from vacuuming."""

    #: "session", "prepared" or "slot".
    kind: str
    name: str
    application: str
    began: datetime | None
    transactions: int


class Database:
    """One of Django's connections.

    This class itself stands for a database that cannot hold jobs, though handlers may use it.
    """

    is_supported = False
    #: The SQL function that gives a value's stored size.
    size_function = "length"

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.alias: str = connection.alias

    # Statements

    def run(self, statement: str, /, **params: Any) -> list[Any]:
        """The rows that it returns. A list, set or dict among the params is an array."""
        return self._run_each(statement, [params])

    def run_prepared(self, statement: str, /, **params: Any) -> list[Any]:
        """As `run`, for a frequent statement whose plan cannot go stale."""
        return self.run(statement, **params)

    def load(self, model: type[M], statement: str, /, **params: Any) -> list[M]:
        """As `run`, for a statement that selects a model's rows."""
        manager = model._default_manager
        return [*manager.raw(self._translate(statement), self._adapt(params), using=self.alias)]

    def run_many(self, statement: str, rows: Iterable[Params]) -> None:
        with self.connection.cursor() as cursor:
            cursor.executemany(self._translate(statement), [*map(self._adapt, rows)])

    def update_each(self, statement: str, rows: Sequence[Params]) -> list[Any]:
        """Runs an UPDATE `WHERE id = :id` for each row. Other parameters are `:name::type`."""
        raise NotImplementedError

    def update_each_and_run(
        self, update: str, rows: Sequence[Params], statement: str, params: Params
    ) -> tuple[Updated, list[Any]]:
        """`update_each` and `run` in one commit and, if the database can, in one round trip."""
        with self.transaction():
            return Updated.of(self.update_each(update, rows)), self.run(statement, **params)

    def lock(self, statement: str, /, **params: Any) -> None:
        """Inside a transaction: runs a statement whose only purpose is to take a lock."""
        self.run(statement, **params)

    def now(self) -> datetime:
        return clock.local_now()

    def _run_each(self, statement: str, rows: Sequence[Params]) -> list[Any]:
        translated, returned = self._translate(statement), []
        with self.connection.cursor() as cursor:
            for params in rows:
                cursor.execute(translated, self._adapt(params))
                returned += cursor.fetchall()
        return returned

    def _translate(self, statement: str) -> str:
        raise NotImplementedError

    def _adapt(self, params: Params) -> Params:
        raise NotImplementedError

    # New rows

    def insert(self, model: type[Model], columns: Columns, count: int) -> list[int]:
        """A column is a list, or one value for all rows. Returns the new ids, in order."""
        return self._insert_values(model, columns, count, "")

    def insert_new(self, model: type[Model], columns: Columns, count: int) -> list[int]:
        """Passes over rows that a unique index refuses. Returns the others' ids, ascending."""
        return self._insert_values(model, columns, count, "ON CONFLICT DO NOTHING")

    def reserve_ids(self, model: type[Model], count: int) -> list[int] | None:
        """Ascending ids for rows that will be inserted in another order, if that is possible."""
        return None

    def _insert_values(
        self, model: type[Model], columns: Columns, count: int, clause: str
    ) -> list[int]:
        adapted = [self._for_column(model, name, value, count) for name, value in columns.items()]
        target = f"INSERT INTO {model._meta.db_table} ({', '.join(columns)})"
        one_row = f"({', '.join(['%s'] * len(columns))})"
        ids: list[int] = []
        with self.connection.cursor() as cursor:
            for rows in batching.split([*zip(*adapted, strict=True)], batching.INSERT_ROWS):
                statement = f"{target} VALUES {', '.join([one_row] * len(rows))} {clause}"
                cursor.execute(f"{statement} RETURNING id", [*chain.from_iterable(rows)])
                ids += [pk for (pk,) in cursor.fetchall()]
        return sorted(ids)

    def _for_column(self, model: type[Model], name: str, value: Any, count: int) -> list[Any]:
        adapt = model._meta.get_field(name).get_db_prep_save  # type: ignore[union-attr]
        if isinstance(value, list):
            return [adapt(each, self.connection) for each in value]
        return [adapt(value, self.connection)] * count

    # Times, for the ORM

    def instant_to_store(self, instant: datetime) -> datetime | str:
        return instant

    def instant_as_read(self, value: datetime) -> datetime:
        return value

    # Transactions

    def transaction(self, savepoint: bool = False) -> AbstractContextManager[None]:
        """One that reads and then writes. Inside the caller's, it joins that one."""
        return transaction.atomic(self.alias, savepoint=savepoint)

    def unless_locked(self) -> AbstractContextManager[None]:
        """Inside a transaction: undoes the block, in place of waiting for another transaction."""
        return nullcontext()

    def following_indexes(self) -> AbstractContextManager[None]:
        """For reads alone: forbids the plans that stale statistics make look cheap."""
        return nullcontext()

    def keeps_snapshots(self) -> bool:
        """Whether a transaction that began now would be REPEATABLE READ or stricter."""
        return False

    def update_before_commit(self, updates: Mapping[str, Params]) -> list[Any]:
        """Runs one-row UPDATEs as a handler's transaction ends. Returns the last one's rows."""
        return [self.run(update, **row) for update, row in updates.items()][-1]

    @property
    def commits_by_hand(self) -> bool:
        """With AUTOCOMMIT off, Django runs no on_commit hook."""
        connection = self.connection
        if connection.in_atomic_block:
            return not connection.commit_on_exit
        return not connection.autocommit

    def on_commit(self, function: Callable[[], None]) -> None:
        """Calls it at once, if no atomic block is open."""
        if self.connection.in_atomic_block:
            self.connection.on_commit(function)
        else:
            function()

    def snapshot_holders(self) -> list[SnapshotHolder]:
        """The oldest first."""
        return []

    # Leases

    def lease_duration(self, setting: timedelta) -> timedelta:
        return setting

    def lease_has_ended(self, leases: QuerySet[Any]) -> Q:
        """A filter for those of the leases that have ended."""
        return Q(expires_at__lte=Now())

    def uptime(self) -> timedelta:
        return timedelta.max

    # Wake-ups

    def notify(self, payload: str) -> None:
        """Inside a transaction, it goes out at the commit."""

    def listen(self, even_behind_a_pooler: bool) -> bool:
        """Tells whether notices can reach this connection."""
        return True

    def receive(self, seconds: float) -> list[str]:
        """Waits that long at most for payloads. An empty one means anything may be new."""
        raise NotImplementedError

    # A processor's own connections

    def own_options(self, role: str) -> dict[str, Any]:
        """The OPTIONS for one."""
        return dict(self.connection.settings_dict["OPTIONS"])

    def connect(self) -> None:
        self.connection.ensure_connection()

    def cut(self) -> None:
        """From another thread: makes a statement that hangs on the network fail."""

    # The connections of handlers

    def is_quiet(self) -> bool:
        """Whether it is known, with no round trip, that the server has not closed it."""
        return False

    def has_open_transaction(self) -> bool:
        return bool(self.connection.in_atomic_block)

    def has_failed_transaction(self) -> bool:
        return bool(self.connection.needs_rollback)

    def cancel_query(self, by_signal: bool) -> None:
        """From another thread. With `by_signal`, a signal interrupts the querying thread too."""

    def end_queries_with_process(self) -> None:
        """Has the server abort this connection's query if our process is killed."""

    def discard(self) -> None:
        """Closes it, also inside an atomic block, where Django would leave it unusable."""
        connection = self.connection
        connection.in_atomic_block = connection.closed_in_transaction = False
        connection.needs_rollback = False
        with suppress(Error):
            connection.close()
