"""Numbers and spans of time, as a person on call reads them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta

from django.utils.formats import number_format

from task_coordinator.values.durations import format_duration


@dataclass(frozen=True)
class Count:
    value: int = 0
    #: Counting stopped here, so there may be more.
    is_capped: bool = False

    @classmethod
    def up_to(cls, cap: int, found: int) -> Count:
        """For a read that asked for one more than `cap`."""
        return cls(min(found, cap), found > cap)

    @classmethod
    def sum(cls, counts: Iterable[Count]) -> Count:
        return sum(counts, cls())

    def __add__(self, other: Count) -> Count:
        return Count(self.value + other.value, self.is_capped or other.is_capped)

    def __bool__(self) -> bool:
        return self.value > 0 or self.is_capped

    def __str__(self) -> str:
        return number_format(self.value, force_grouping=True) + "+" * self.is_capped


def roughly(span: timedelta) -> str:
    """Its two largest units, such as "3h 20min"."""
    seconds = max(span.total_seconds(), 0)
    if seconds < 0.9995:
        return f"{round(seconds * 1000, 1 if seconds < 0.01 else 0):g}ms"
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    return " ".join(format_duration(timedelta(seconds=round(seconds))).split()[:2])
