"""The size of every batch. Tests shrink them, so they are read when used and never copied."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

#: The rows that one statement or one short transaction changes.
ROWS = 1000
#: The rows of one INSERT, which has a parameter for each value.
INSERT_ROWS = 500
#: The jobs that are in memory at once with their params and results.
WHOLE_ROWS = 50
#: The jobs of one status that are read for one slice of the tallies.
TALLIED_ROWS = 50_000


def split(items: Sequence[T], size: int | None = None) -> Iterator[Sequence[T]]:
    size = size or ROWS
    for start in range(0, len(items), size):
        yield items[start : start + size]
