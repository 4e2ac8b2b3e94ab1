"""New rows, held by column, so that what they have in common is dealt with once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache
from itertools import chain, repeat
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from task_coordinator.db import batching, clock, sql
from task_coordinator.store import tables

#: COPY takes two more round trips than INSERT.
_FEWEST_COPIED = 10
_SEQUENCE = "(SELECT pg_get_serial_sequence(%(table)s::text, 'id')::regclass)"
_RESERVE = f"""SELECT string_agg(nextval({_SEQUENCE})::text, ' ')
    FROM generate_series(1, %(count)s::integer)
    WHERE has_sequence_privilege({_SEQUENCE}, 'USAGE') AND NOT row_security_active(%(table)s::text)
"""


class Rows:
    """Each column is one value for all rows, or a list with a value for each."""

    def __init__(self, count: int, **columns: Any) -> None:
        self.count = count
        self.columns = {name: value for name, value in columns.items() if value is not None}

    def each(self, name: str) -> list[Any]:
        value = self.columns.get(name)
        return value if isinstance(value, list) else [value] * self.count

    def take(self, indexes: Sequence[int]) -> Rows:
        columns = {
            name: [value[index] for index in indexes] if isinstance(value, list) else value
            for name, value in self.columns.items()
        }
        return Rows(len(indexes), **columns)

    def insert(self, using: str, model: type[Model]) -> list[int]:
        """Returns the new ids, in the order of the rows."""
        connection = connections[using]
        if self.count < _FEWEST_COPIED or not self.reserve_ids(using, model):
            return self._insert_values(connection, model, "")
        columns = [
            value if isinstance(value, list) else repeat(str(value), self.count)
            for value in self.columns.values()
        ]
        statement = f"COPY {self._target(connection, model)} FROM STDIN"
        with (
            connection.cursor() as cursor,
            connection.wrap_database_errors,
            cursor.copy(statement) as copy,
        ):
            write = copy.write_row
            for row in zip(*columns, strict=True):
                write(row)
        return self.each("id")

    def reserve_ids(self, using: str, model: type[Model]) -> bool:
        """Gives the rows ascending ids, as COPY returns none. False where COPY is not allowed.

        A role may have no right to the sequence, and COPY does not support row-level security.
        """
        connection = connections[using]
        if connection.vendor != "postgresql":
            return False
        params = {"table": model._meta.db_table, "count": self.count}
        if ids := sql.run(connection, _RESERVE, params)[0][0]:
            self.columns["id"] = [*map(int, ids.split())]
        return bool(ids)

    def insert_new(self, using: str, model: type[Model]) -> list[int]:
        """Passes over rows that a unique index refuses. Returns the others' ids, ascending."""
        return self._insert_values(connections[using], model, "ON CONFLICT DO NOTHING")

    def as_jobs(self, using: str) -> list[tables.Job]:
        shown = {name: derive(_for_users, value) if _is_time(value) else value
                 for name, value in self.columns.items()}  # fmt: skip
        own = {name: value for name, value in shown.items() if isinstance(value, list)}
        shared = {name: value for name, value in shown.items() if name not in own}
        return list(map(job_builder(using, shared, tuple(own)), zip(*own.values(), strict=True)))

    def _insert_values(
        self, connection: BaseDatabaseWrapper, model: type[Model], clause: str
    ) -> list[int]:
        adapted = {
            name: derive(sql.adapter(connection, model, name), value)
            for name, value in self.columns.items()
        }
        columns = Rows(self.count, **adapted)
        target = f"INSERT INTO {self._target(connection, model)}"
        if self.count == 1:  # As of a tick or a failure, and common enough to prepare.
            values = ", ".join(f"%({name})s" for name in adapted)
            statement = f"{target} VALUES ({values}) {clause} RETURNING id"
            params = {name: columns.each(name)[0] for name in adapted}
            return [pk for (pk,) in sql.run(connection, statement, params, prepare=True)]
        values = f"({', '.join(['%s'] * len(adapted))})"
        ids: list[int] = []
        with connection.cursor() as cursor:
            rows = list(zip(*map(columns.each, adapted), strict=True))
            for batch in batching.split(rows, batching.INSERT_ROWS):
                cursor.execute(
                    f"{target} VALUES {', '.join([values] * len(batch))} {clause} RETURNING id",
                    list(chain.from_iterable(batch)),
                )
                ids += [pk for (pk,) in cursor.fetchall()]
        return sorted(ids)

    def _target(self, connection: BaseDatabaseWrapper, model: type[Model]) -> str:
        return f"{model._meta.db_table} ({', '.join(map(connection.ops.quote_name, self.columns))})"


def derive(function: Callable[..., Any], *columns: Any) -> Any:
    """A column computed from others: once, unless one of them differs from row to row."""
    if not any(isinstance(column, list) for column in columns):
        return function(*columns)
    return list(map(function, *(c if isinstance(c, list) else repeat(c) for c in columns)))


def job_builder(
    using: str, shared: dict[str, Any], names: Sequence[str]
) -> Callable[[Sequence[Any]], tables.Job]:
    """Makes a saved Job of a row, in a tenth of the time that the model's constructor takes."""
    model, new, pinned = tables.Job, object.__new__, tables.Pinned
    template = _blank_job() | shared

    def build(row: Sequence[Any]) -> tables.Job:
        job = new(model)
        job.__dict__ = values = template.copy()
        values.update(zip(names, row))  # noqa: B905 (a row may carry more than its job needs)
        state = values["_state"] = pinned()
        state.db = using
        return job

    return build


@cache
def _blank_job() -> dict[str, Any]:
    return dict(vars(tables.Job()))


def _is_time(column: Any) -> bool:
    return isinstance(column[0] if isinstance(column, list) else column, datetime)


def _for_users(instant: datetime | None) -> datetime | None:
    return instant and clock.for_users(instant)
