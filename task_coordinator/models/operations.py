"""What the models' methods ask of the store.

The store is built on the models, so they cannot import it. They declare here what they need, and
`apps.py` hands them `store.jobs.control` and `store.schedules.editing`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from django.db.models import QuerySet

from task_coordinator.db import compat


class Targets(NamedTuple):
    """The rows that an operation is for."""

    using: str
    ids: Sequence[int]
    #: The queryset that they came from. A row that has left it by the time it is locked is spared.
    matching: QuerySet[Any] | None = None

    @classmethod
    def of(cls, rows: QuerySet[Any]) -> Targets:
        using = compat.write_alias(rows)
        return cls(using, [*rows.using(using).values_list("pk", flat=True)], rows)


class JobOperations(Protocol):
    """Those that take targets pass over jobs whose status forbids them, and count the rest."""

    def cancel(self, targets: Targets) -> int: ...
    def retry(self, targets: Targets) -> int: ...
    def reschedule(self, targets: Targets, run_at: datetime | None) -> int: ...
    def delete(self, targets: Targets) -> int: ...
    def set_first_status(self, using: str, jobs: Sequence[Any]) -> None: ...


class ScheduleOperations(Protocol):
    """`pause`, `resume`, `skip` and `backoff` return False if the schedule has been deleted."""

    def pause(self, using: str, pk: int) -> bool: ...
    def resume(self, using: str, pk: int) -> bool: ...
    def skip(self, using: str, pk: int, ticks: int) -> bool: ...
    def backoff(self, using: str, pk: int, factor: float) -> bool: ...
    def run_now(self, using: str, pk: int) -> Any: ...
    def merge(self, using: str, schedule: Any, untouched: Iterable[str]) -> bool: ...
    def delete(self, targets: Targets) -> int: ...


jobs: JobOperations
schedules: ScheduleOperations
