"""Chooses the promoter's next batch, so that a flood of one kind of job delays no other.

A backlog is a set of rows that wait for the promoter. While it fits in one batch, it is taken
whole, and its order does not matter. A larger one is taken by groups. A group is the rows of one
method and one priority, and a loose index scan finds the first row of each.

- The groups of the highest priority share the batch equally. What they leave goes to the next.
- Every other method gets a few rows, as the flood may belong to a method that is paused.
- A method's lower priorities wait until its higher ones are done.

Some rows cannot be settled, because a caller's transaction holds a job that they depend on. If a
whole batch is of that kind, a cursor walks on through the backlog, a page at each step.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

from django.db.backends.base.base import BaseDatabaseWrapper

from task_coordinator.db import batching, sql

#: A named tuple of columns, with `id` and `method` among them.
Row = TypeVar("Row", bound=NamedTuple)


@dataclass(frozen=True)
class Backlog(Generic[Row]):
    """It needs an index on `lead`, the method, the negated priority, `order` and the id."""

    table: str
    row: type[Row]
    #: Selects its rows. It repeats the conditions of the partial indexes that hold them.
    condition: str
    #: An order in which an index gives all its rows.
    plain_order: str
    #: The first column of the index by groups, and a subquery of the values that it can have.
    lead: str
    lead_values: str
    #: The order within a group.
    order: str
    #: Selects the rows with those values, where `condition` does not.
    scope: str = "true"
    #: Selects the rows whose time has come. They are the first of their group.
    is_due: str = "true"
    #: Whether rows are locked as they are chosen, and locked ones are passed over.
    locks: bool = True
    #: Whether its rows depend on other jobs. Then a few of each group's newest are taken too, as
    #: the oldest may lead to no runnable job: 100,000 jobs can join one serial key's line.
    can_be_held_up: bool = False


class _Group(NamedTuple):
    rank: int
    method: str
    first_row: int


class Reader(Generic[Row]):
    def __init__(self, backlog: Backlog[Row]) -> None:
        self._backlog = backlog
        self._cursor = 0

    def settle_batch(
        self, connection: BaseDatabaseWrapper, settle: Callable[[list[Row]], int], **params: Any
    ) -> int:
        """Calls `settle`, which counts the rows that it could settle, and returns that count."""

        def read(name: str, **more: Any) -> list[Any]:
            statement = _statements(self._backlog, sql.dialect(connection))[name]
            row: Any = _Group if name == "groups" else self._backlog.row
            return [*map(row._make, sql.run(connection, statement, params | more))]

        def take(name: str, groups: Sequence[_Group], each: int) -> list[Any]:
            firsts = sql.array(connection, [group.first_row for group in groups])
            return read(name, firsts=firsts, each=each)

        first = read("first")
        if len(first) <= batching.ROWS:
            return settle(first) if first else 0
        if settled := settle(self._share(read("groups"), take)):
            return settled
        if not self._backlog.can_be_held_up:
            return 0
        page = read("page", after=self._cursor)
        self._cursor = page[-1].id if len(page) == batching.ROWS else 0
        return settle(page)

    def _share(
        self, groups: list[_Group], take: Callable[[str, Sequence[_Group], int], list[Any]]
    ) -> list[Row]:
        few = max(batching.ROWS // 100, 1)
        size = batching.ROWS - few if self._backlog.can_be_held_up else batching.ROWS
        batch: list[Any] = []
        served: list[_Group] = []
        has_more: set[str] = set()
        for _, of_one_priority in groupby(sorted(groups), attrgetter("rank")):
            if peers := [group for group in of_one_priority if group.method not in has_more]:
                each = max(max(size - len(batch), few) // len(peers), 1)
                rows = take("oldest", peers, each)
                counts = Counter(row.method for row in rows)
                has_more |= {method for method, count in counts.items() if count >= each}
                batch += rows
                served += peers
        if self._backlog.can_be_held_up and served:
            batch += take("newest", served, max(few // len(served), 1))
        return [*dict.fromkeys(batch)]


@cache
def _statements(backlog: Backlog[Any], dialect: sql.Dialect) -> dict[str, str]:
    table, lead, order = backlog.table, backlog.lead, backlog.order
    columns = ", ".join(backlog.row._fields)
    rows = f"{table} WHERE ({backlog.condition})"
    lock = dialect.skip_locked if backlog.locks else ""

    def first_row(condition: str) -> str:
        return f"""(SELECT id FROM {rows} AND {condition}
            ORDER BY method, (-priority), {order}, id LIMIT 1)"""

    same_method = f"{lead} = head.{lead} AND method = head.method"
    next_priority = first_row(f"{same_method} AND (-priority) > (-head.priority)")
    next_method = first_row(f"{lead} = head.{lead} AND method > head.method")

    def of_each_group(direction: str) -> str:
        chosen = f"""FROM {rows} AND {same_method} AND (-priority) = (-head.priority)
            AND {backlog.is_due}
            ORDER BY {order} {direction}, id {direction} LIMIT %(each)s {lock}"""
        return f"""SELECT {", ".join(f"taken.{name}" for name in backlog.row._fields)}
            FROM {table} AS head CROSS JOIN {dialect.lateral(table, columns, chosen)}
            WHERE head.id {dialect.among("firsts")}"""

    return {
        "first": f"""SELECT {columns} FROM {rows} AND {backlog.scope} AND {backlog.is_due}
            ORDER BY {backlog.plain_order} LIMIT %(batch)s + 1 {lock}""",
        "page": f"""SELECT {columns} FROM {rows} AND {backlog.is_due}
            AND id > CAST(%(after)s AS bigint) ORDER BY id LIMIT %(batch)s {lock}""",
        "groups": f"""WITH RECURSIVE hop(pk) AS (
                SELECT {first_row(f"{lead} = value")} FROM ({backlog.lead_values}) AS leads
                UNION ALL SELECT (
                    SELECT COALESCE({next_priority}, {next_method})
                    FROM {table} AS head WHERE head.id = pk
                ) FROM hop WHERE pk IS NOT NULL)
            SELECT -priority, method, id FROM {table}
            WHERE id {dialect.one_of("SELECT pk FROM hop")} AND {backlog.is_due}""",
        "oldest": of_each_group("ASC"),
        "newest": of_each_group("DESC"),
    }


def one_of(*words: str) -> str:
    """For `lead_values`."""
    return " UNION ALL ".join(f"SELECT '{word}' AS value" for word in words)
