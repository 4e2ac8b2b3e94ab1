"""New rows, held by column, so that what they have in common is dealt with once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import repeat
from typing import Any

from django.db.models import Model

from task_coordinator.db import database
from task_coordinator.models import Job
from task_coordinator.store import instances
from task_coordinator.values import instants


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
        return database(using).insert(model, self.columns, self.count)

    def insert_new(self, using: str, model: type[Model]) -> list[int]:
        """Passes over rows that a unique index refuses. Returns the others' ids, ascending."""
        return database(using).insert_new(model, self.columns, self.count)

    def as_jobs(self, using: str) -> list[Job]:
        shown = {
            name: derive(instants.for_users, value) if _is_time(value) else value
            for name, value in self.columns.items()
        }
        own = {name: value for name, value in shown.items() if isinstance(value, list)}
        shared = {name: value for name, value in shown.items() if name not in own}
        build = instances.builder(using, shared, tuple(own))
        return [*map(build, zip(*own.values(), strict=True))]


def derive(function: Callable[..., Any], *columns: Any) -> Any:
    """A column computed from others: once, unless one of them differs from row to row."""
    if not any(isinstance(column, list) for column in columns):
        return function(*columns)
    return [*map(function, *(c if isinstance(c, list) else repeat(c) for c in columns))]


def _is_time(column: Any) -> bool:
    return isinstance(column[0] if isinstance(column, list) else column, datetime)
