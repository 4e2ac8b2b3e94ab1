"""Points in time. Inside the app every one is aware and in UTC, whatever USE_TZ says."""

from datetime import UTC, datetime, timedelta

from django.conf import settings
from django.utils import timezone

from task_coordinator.exceptions import InvalidValue
from task_coordinator.values.spelling import quote

#: Earlier than any time that is stored.
EARLIEST = datetime(999, 1, 1, tzinfo=UTC)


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


def from_database(value: datetime | str) -> datetime:
    """A time from a row of hand-written SQL. SQLite gives an expression's as text, in UTC."""
    if isinstance(value, str):
        return datetime.fromisoformat(value).replace(tzinfo=UTC)
    return aware(value)
