"""What a running job keeps from starting, besides another attempt of itself.

Three things follow from that answer. Losing the lease stops the job before another can start in its
place. If it cannot be stopped, the next job in that place is warned. And its end wakes whoever
waits for the place.

A job with an exclusion must not be prefetched. `Handler.can_prefetch` sees to that for a method's
options, and `claim.sql` for a job's own columns.
"""

from enum import StrEnum
from typing import NamedTuple

from task_coordinator.config.registry import Handler


class Scope(StrEnum):
    """The values are stored in `Overrun.place`."""

    SERIAL_KEY = "serial"
    SCHEDULE = "schedule"
    CONCURRENCY = "method"


class Exclusion(NamedTuple):
    scope: Scope
    name: str | int
    #: The wake-up that the job's end calls for. The promoter finds a serial key's by itself.
    topic: str | None = None
    #: The monotonic time from which another job may want the place.
    wanted_at: float = 0.0

    @property
    def place(self) -> str:
        return f"{self.scope} {self.name}"


def of(handler: Handler, serial_key: str | None, schedule: int | None) -> tuple[Exclusion, ...]:
    found: tuple[Exclusion, ...] = ()
    if serial_key:
        found += (Exclusion(Scope.SERIAL_KEY, serial_key),)
    if schedule:
        found += (Exclusion(Scope.SCHEDULE, schedule),)
    if handler.concurrency:
        found += (Exclusion(Scope.CONCURRENCY, handler.method, topic=handler.method),)
    return found
