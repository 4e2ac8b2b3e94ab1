"""What a schedule is told to do: an entry of JOB_SCHEDULES, a call of every(), or a stored row."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any

from django.conf import settings
from django.core.exceptions import NON_FIELD_ERRORS, ValidationError
from django.core.signals import setting_changed
from django.dispatch import receiver

from task_coordinator.config import options, registry
from task_coordinator.config.conf import at_least, conf
from task_coordinator.config.options import Code, Misconfigured, optional
from task_coordinator.exceptions import InvalidValue, UnknownMethod
from task_coordinator.values import payloads, recurrence
from task_coordinator.values.durations import NO_LIMIT, parse_duration, parse_positive_duration
from task_coordinator.values.spelling import quote, suggest

CATCH_UPS = ("latest", "none", "all")


@dataclass(frozen=True)
class Definition:
    """Its attributes are the fields of the same names on IntervalLock."""

    name: str
    method: str
    params: dict[str, Any] = field(default_factory=dict)
    interval: timedelta | None = None
    offset: timedelta | None = None
    cron: str = ""
    timezone: str = ""
    catch_up: str = "latest"
    timeout: timedelta | None = None
    priority: int | None = None


def rule_of(
    interval: timedelta | None, offset: timedelta | None, cron: str, timezone: str
) -> recurrence.Rule:
    """The rule of a definition or of a stored row, which may have been edited by hand."""
    if bool(interval) == bool(cron):
        raise InvalidValue('it needs exactly one of "interval" and "cron".')
    if interval:
        return recurrence.Interval(
            _parse_interval(interval), parse_duration(offset or timedelta(0))
        )
    zone = recurrence.parse_zone(timezone or settings.TIME_ZONE)
    return recurrence.Cron(recurrence.parse_cron(cron), zone)


def _parse_catch_up(value: object) -> str:
    if not isinstance(value, str) or (policy := value[:99].strip().lower()) not in CATCH_UPS:
        raise InvalidValue(f"{quote(value)} is not a policy. {suggest(value, CATCH_UPS)}")
    return policy


def _parse_cron(value: Any) -> str:
    recurrence.parse_cron(value)
    return " ".join(value.split())


_parse_interval = at_least(timedelta(milliseconds=100))

PARSERS: dict[str, options.Parser] = {
    "method": optional(options.parse_name),
    "params": lambda value: json.loads(payloads.encode_params(value, conf().max_payload_bytes)),
    "interval": optional(_parse_interval),
    "offset": optional(parse_duration),
    "cron": optional(_parse_cron),
    "timezone": optional(lambda value: recurrence.parse_zone(value).key),
    "catch_up": _parse_catch_up,
    "timeout": lambda value: NO_LIMIT if value is None else parse_positive_duration(value),
    "priority": optional(options.parse_priority),
}


def parse(place: str, name: Any, written: object) -> Definition:
    read = options.Options(place, written, PARSERS)
    try:
        name = options.parse_name(name)
    except InvalidValue as error:
        read.refuse(Code.BAD_NAME, str(error))
    given = {option for option, value in read.written.items() if value is not None}
    if ("interval" in given) == ("cron" in given):
        how_many = "only one" if "cron" in given else "one"
        read.refuse(Code.MISSING_OR_CONFLICTING, f'give {how_many} of "interval" and "cron".')
    for option, kind in (("offset", "interval"), ("timezone", "cron")):
        if option in given and kind not in given:
            read.refuse(Code.MISSING_OR_CONFLICTING, f'it goes only with "{kind}".', option)
    method = read.values["method"] = read.values.get("method") or name
    try:
        registry.require(method)
    except UnknownMethod as error:
        read.refuse(Code.UNKNOWN_METHOD, str(error), "method")
    values = {option: value for option, value in read.checked().items() if value is not None}
    return Definition(name=name, **values)


def validate(name: Any, written: Mapping[str, object]) -> Definition:
    """As `parse`, for a schedule that is made at run time."""
    try:
        return parse(f"Schedule {quote(name)}", name, written)
    except Misconfigured as error:
        messages: dict[str, list[str]] = {}
        for mistake in error.mistakes:
            messages.setdefault(mistake.option or NON_FIELD_ERRORS, []).append(str(mistake))
        raise ValidationError(messages) from None


def belongs_to_settings(name: str) -> str:
    return f"Schedule {quote(name)} is in JOB_SCHEDULES. Change it there."


def entries() -> Mapping[str, object]:
    return options.as_dict("JOB_SCHEDULES", getattr(settings, "JOB_SCHEDULES", {}))


def parse_entry(name: str) -> Definition:
    return parse(f"JOB_SCHEDULES[{quote(name)}]", name, entries()[name])


@cache
def declared() -> Mapping[str, Definition]:
    return {name: parse_entry(name) for name in entries()}


@receiver(setting_changed)
def _forget(**_: object) -> None:
    declared.cache_clear()
