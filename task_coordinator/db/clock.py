"""Lets users' tests put the database's clock forward, so that they need not wait."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

#: While this is set, the process takes the time from `local_now`, and not from the database.
ahead = timedelta(0)


def local_now() -> datetime:
    return datetime.now(UTC) + ahead


@contextmanager
def running_ahead(by: timedelta) -> Iterator[None]:
    global ahead
    before, ahead = ahead, ahead + by
    try:
        yield
    finally:
        ahead = before
