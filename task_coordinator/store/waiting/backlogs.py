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
from functools import cache, partial
from itertools import groupby
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

from task_coordinator.db import batching, database
from task_coordinator.store.refusals import Settler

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
    def __init__(self, using: str, backlog: Backlog[Row], **params: Any) -> None:
        self._using, self._backlog, self._params = using, backlog, params
        self.settler = Settler(using)
        self._cursor = 0

    def settle_batch(self, change: Callable[[list[Row]], int]) -> int:
        """In one transaction, calls `change`, which counts the rows that it could settle."""
        return self.settler.run(partial(self._settle_batch, change))

    def _settle_batch(self, change: Callable[[list[Row]], int]) -> int:
        first = self._read("first")
        if len(first) <= batching.ROWS:
            return self.settler.settle(first, change)
        settled = self.settler.settle(self._fair_batch(), change)
        if settled or not self._backlog.can_be_held_up:
            return settled
        page = self._read("page", after=self._cursor)
        self._cursor = page[-1].id if len(page) == batching.ROWS else 0
        return self.settler.settle(page, change)

    def _read(self, name: str, **params: Any) -> list[Any]:
        row: Any = _Group if name == "groups" else self._backlog.row
        statement = _statements(self._backlog)[name]
        return [*map(row._make, database(self._using).run(statement, **self._params, **params))]

    def _take(self, end: str, groups: Sequence[_Group], each: int) -> list[Any]:
        return self._read(end, firsts=[group.first_row for group in groups], each=each)

    def _fair_batch(self) -> list[Row]:
        groups = self._read("groups")
        few = max(batching.ROWS // 100, 1)
        size = batching.ROWS - few if self._backlog.can_be_held_up else batching.ROWS
        batch: list[Any] = []
        served: list[_Group] = []
        has_more: set[str] = set()
        for _, of_one_priority in groupby(sorted(groups), attrgetter("rank")):
            if peers := [group for group in of_one_priority if group.method not in has_more]:
                each = max(max(size - len(batch), few) // len(peers), 1)
                rows = self._take("oldest", peers, each)
                counts = Counter(row.method for row in rows)
                has_more |= {method for method, count in counts.items() if count >= each}
                batch += rows
                served += peers
        if self._backlog.can_be_held_up and served:
            batch += self._take("newest", served, max(few // len(served), 1))
        return [*dict.fromkeys(batch)]


@cache
def _statements(backlog: Backlog[Any]) -> dict[str, str]:
    table, lead, order = backlog.table, backlog.lead, backlog.order
    columns = ", ".join(backlog.row._fields)
    rows = f"{table} WHERE ({backlog.condition})"
    lock = "FOR NO KEY UPDATE SKIP LOCKED" if backlog.locks else ""

    def first_row(condition: str) -> str:
        return f"""(SELECT id FROM {rows} AND {condition}
            ORDER BY method, (-priority), {order}, id LIMIT 1)"""

    same_method = f"{lead} = head.{lead} AND method = head.method"
    next_priority = first_row(f"{same_method} AND (-priority) > (-head.priority)")
    next_method = first_row(f"{lead} = head.{lead} AND method > head.method")

    def of_each_group(direction: str) -> str:
        return f"""SELECT {", ".join(f"taken.{name}" for name in backlog.row._fields)}
            FROM {table} AS head CROSS JOIN LATERAL (
                SELECT {columns} FROM {rows}
                AND {same_method} AND (-priority) = (-head.priority) AND {backlog.is_due}
                ORDER BY {order} {direction}, id {direction} LIMIT :each {lock}) AS taken
            WHERE head.id = ANY(:firsts::bigint[])"""

    return {
        "first": f"""SELECT {columns} FROM {rows} AND {backlog.scope} AND {backlog.is_due}
            ORDER BY {backlog.plain_order} LIMIT :batch + 1 {lock}""",
        "page": f"""SELECT {columns} FROM {rows} AND {backlog.is_due}
            AND id > :after::bigint ORDER BY id LIMIT :batch {lock}""",
        "groups": f"""WITH RECURSIVE hop(pk) AS (
                SELECT {first_row(f"{lead} = value")} FROM ({backlog.lead_values}) AS leads
                UNION ALL SELECT (
                    SELECT COALESCE({next_priority}, {next_method})
                    FROM {table} AS head WHERE head.id = pk
                ) FROM hop WHERE pk IS NOT NULL)
            SELECT -priority, method, id FROM {table}
            WHERE id = ANY(ARRAY(SELECT pk FROM hop)) AND {backlog.is_due}""",
        "oldest": of_each_group("ASC"),
        "newest": of_each_group("DESC"),
    }


def one_of(*words: str) -> str:
    """For `lead_values`."""
    return " UNION ALL ".join(f"SELECT '{word}' AS value" for word in words)
