"""The TASK_COORDINATOR setting, parsed once."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any

from django.conf import settings
from django.core.signals import setting_changed
from django.dispatch import receiver

from task_coordinator.config import options
from task_coordinator.exceptions import InvalidValue
from task_coordinator.values.durations import (
    format_duration,
    parse_duration,
    parse_positive_duration,
)
from task_coordinator.values.spelling import quote, suggest
from task_coordinator.values.statuses import FINAL, Status

_RETENTION: dict[str, timedelta] = {
    Status.SUCCEEDED: timedelta(days=14),
    Status.CANCELLED: timedelta(days=14),
}


@dataclass(frozen=True)
class Conf:
    timeout: timedelta | None = timedelta(minutes=30)
    lease: timedelta = timedelta(seconds=12)
    poll_interval: timedelta = timedelta(seconds=1)
    notify: bool = True
    listen_database: str | None = None
    max_payload_bytes: int = 2**20
    middleware: tuple[Callable[..., Any], ...] = ()
    retention: Mapping[str, timedelta | None] = field(default_factory=_RETENTION.copy)


def at_least(least: timedelta) -> Callable[[object], timedelta]:
    def parse(value: object) -> timedelta:
        if (duration := parse_duration(value)) < least:
            raise InvalidValue(f"the least allowed is {format_duration(least)}.")
        return duration

    return parse


def parse_alias(value: object) -> str:
    if not isinstance(value, str) or value not in settings.DATABASES:
        hint = suggest(value, settings.DATABASES)
        raise InvalidValue(f"{quote(value)} is not an alias in DATABASES. {hint}")
    return value


def _parse_middleware(value: object) -> tuple[Callable[..., Any], ...]:
    if not isinstance(value, list | tuple):
        raise InvalidValue(f"must be a list of dotted paths, not {quote(value)}.")
    return tuple(map(_parse_manager, value))


def _parse_manager(value: object) -> Callable[..., Any]:
    make = options.function(value)
    if inspect.isclass(make):
        is_wrong = not hasattr(make, "__enter__") and not hasattr(make, "__aenter__")
    else:
        is_wrong = inspect.isgeneratorfunction(make) or inspect.isasyncgenfunction(make)
    if is_wrong:
        raise InvalidValue(
            f"{quote(value)} is not a context manager. Write a function of the job that yields,"
            " and decorate it with @contextmanager."
        )
    return make


def _parse_retention(value: object) -> dict[str, timedelta | None]:
    if not isinstance(value, Mapping):
        raise InvalidValue(f'must be a dict, such as {{"succeeded": "7d"}}, not {quote(value)}.')
    retention: dict[str, timedelta | None] = dict(_RETENTION)
    for written, duration in value.items():
        status = str(written).strip().lower().replace("_", "-").replace(" ", "-")
        if status not in FINAL:
            raise InvalidValue(f"{quote(written)} is not a final status. {suggest(status, FINAL)}")
        retention[status] = options.argument(status, options.optional(parse_duration), duration)
    return retention


PARSERS: dict[str, options.Parser] = {
    "TIMEOUT": options.optional(parse_positive_duration),
    "LEASE": at_least(timedelta(milliseconds=500)),
    "POLL_INTERVAL": at_least(timedelta(milliseconds=10)),
    "NOTIFY": options.boolean,
    "LISTEN_DATABASE": options.optional(parse_alias),
    "MAX_PAYLOAD_BYTES": options.integer(2, 2**27),
    "MIDDLEWARE": _parse_middleware,
    "RETENTION": _parse_retention,
}


@cache
def conf() -> Conf:
    written = getattr(settings, "TASK_COORDINATOR", {})
    values = options.Options("TASK_COORDINATOR", written, PARSERS).checked()
    return Conf(**{key.lower(): value for key, value in values.items()})


@receiver(setting_changed)
def _forget(**_: object) -> None:
    conf.cache_clear()
