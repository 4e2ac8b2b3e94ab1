"""The database's clock. Inside the app every instant is aware, whatever USE_TZ says."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from django.conf import settings
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils import timezone

from task_coordinator.exceptions import InvalidValue
from task_coordinator.values.spelling import quote

#: Earlier than any time that is stored.
EVER = datetime(999, 1, 1, tzinfo=UTC)

_ahead = timedelta(0)


def now(using: str) -> datetime:
    connection = connections[using]
    if instant := _local_now(connection):
        return instant
    with connection.cursor() as cursor:
        cursor.execute("SELECT statement_timestamp()")
        return from_database(cursor.fetchone()[0])


def bound_now(connection: BaseDatabaseWrapper) -> datetime | str | None:
    """The value for a statement's `now` parameter. None leaves it to the server."""
    instant = _local_now(connection)
    return instant and for_database(instant, connection)


@contextmanager
def running_ahead(by: timedelta) -> Iterator[None]:
    """Puts the clock forward in this process, so that users' tests need not wait."""
    global _ahead
    before, _ahead = _ahead, _ahead + by
    try:
        yield
    finally:
        _ahead = before


def parse_instant(value: object) -> datetime:
    """A time that a user gave, in UTC."""
    if not isinstance(value, datetime):
        cure = ' Add a timedelta to timezone.now(), or in schedule() use delay="10min".'
        is_duration = isinstance(value, timedelta | str)
        raise InvalidValue(f"{quote(value)} is not a datetime.{cure if is_duration else ''}")
    if settings.USE_TZ and timezone.is_naive(value):
        raise InvalidValue(
            f"{value} is naive: it has no time zone. Use timezone.now() or timezone.make_aware()."
        )
    if not 1970 <= value.year <= 9000:
        raise InvalidValue(f"{value} is not between the years 1970 and 9000.")
    return aware(value)


def aware(instant: datetime) -> datetime:
    """An instant as users hold it, in UTC."""
    if instant.tzinfo is None:
        instant = instant.replace(tzinfo=timezone.get_default_timezone())
    return instant.astimezone(UTC)


def for_users(instant: datetime) -> datetime:
    """An instant as a model's attribute holds it: local and naive without USE_TZ."""
    if settings.USE_TZ:
        return instant
    return instant.astimezone(timezone.get_default_timezone()).replace(tzinfo=None)


def for_database(instant: datetime, connection: BaseDatabaseWrapper) -> datetime | str:
    instant = aware(instant)
    return str(instant.replace(tzinfo=None)) if connection.vendor == "sqlite" else instant


def from_database(value: datetime | str) -> datetime:
    """A timestamptz, or the UTC text that SQLite holds."""
    if isinstance(value, str):
        return datetime.fromisoformat(value).replace(tzinfo=UTC)
    return aware(value)


def _local_now(connection: BaseDatabaseWrapper) -> datetime | None:
    # SQLite shares this host's clock, but tells only milliseconds.
    if _ahead or connection.vendor == "sqlite":
        return datetime.now(UTC) + _ahead
    return None
