"""A piece of background work, which a `Loop` takes in steps."""

import time

from task_coordinator.config.conf import conf
from task_coordinator.store import wakeups


class Chore:
    """Safe to run in every processor at once, and to break off at any statement."""

    #: What it does, for a sentence such as "The database refuses the pruning".
    name: str
    #: The wake-up that brings its next step forward. With none, it keeps to its own time.
    topic: str | None = None
    #: The seconds until its next step, after the database has refused one.
    wait_after_refusal = 1.0
    #: Whether it takes one more step, `finish`, when its loop stops.
    finishes = False

    @property
    def fault(self) -> str:
        """A sentence on what it keeps failing to do, while it goes on with the rest."""
        return ""

    def step(self) -> float:
        """Does a bounded piece of work, and returns the seconds until the next."""
        raise NotImplementedError

    def finish(self) -> float:
        raise NotImplementedError

    def on_wakeup(self, topics: set[str]) -> bool:
        """Tells whether they concern it."""
        return self.topic is not None and not topics.isdisjoint((self.topic, wakeups.EVERYTHING))

    def on_error(self) -> None:
        """Its step met a database error, and may or may not have committed."""


def retry_locked(since: float) -> float:
    """The seconds until the next try at rows that another transaction has held since that time."""
    return min(max((time.monotonic() - since) / 2, 0.01), conf().poll_interval.total_seconds(), 1)
