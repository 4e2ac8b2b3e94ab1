"""Durations, rates and sizes, as people write them.

Django's own parser refuses "5s" and accepts "5", the opposite of what is safe.
"""

import re
from dataclasses import dataclass
from datetime import timedelta
from fractions import Fraction
from typing import TypeAlias

from task_coordinator.exceptions import InvalidValue
from task_coordinator.values.spelling import quote

Duration: TypeAlias = timedelta | str

LONGEST = timedelta(days=36_500)
MICROSECOND = timedelta(microseconds=1)
# Where NULL means "as the handler says", this stands for a timeout of None.
NO_LIMIT = timedelta(0)

_LONGEST_TEXT = 100
_UNITS = {
    timedelta(weeks=1): "w wk wks week weeks",
    timedelta(days=1): "d day days",
    timedelta(hours=1): "h hr hrs hour hours",
    timedelta(minutes=1): "min m mins minute minutes",
    timedelta(seconds=1): "s sec secs second seconds",
    timedelta(milliseconds=1): "ms msec msecs millisecond milliseconds",
}
_MICROSECONDS = {
    name: unit // MICROSECOND for unit, names in _UNITS.items() for name in names.split()
}
_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_AMOUNT = re.compile(rf"({_NUMBER}) ?([a-z]+)")
_AMOUNTS = re.compile(rf"{_AMOUNT.pattern}(?:(?:,? and |, | )?{_AMOUNT.pattern})*")
_RATE = re.compile(r"([0-9]{1,9}) ?(?:/| per ) ?(.+)")


@dataclass(frozen=True)
class Rate:
    count: int
    window: timedelta


def parse_duration(value: object) -> timedelta:
    """A timedelta, or text such as "1h30min", as a timedelta of zero or more."""
    microseconds = value // MICROSECOND if isinstance(value, timedelta) else _read_duration(value)
    if microseconds < 0:
        raise InvalidValue("a duration cannot be negative.")
    if microseconds > LONGEST // MICROSECOND:
        raise InvalidValue("a duration cannot be longer than 100 years.")
    return microseconds * MICROSECOND


def parse_positive_duration(value: object) -> timedelta:
    if not (duration := parse_duration(value)):
        raise InvalidValue("the duration must be longer than zero.")
    return duration


def format_duration(duration: timedelta) -> str:
    """Text that `parse_duration` reads back as the same duration."""
    parts = []
    for unit, names in list(_UNITS.items())[1:-1]:
        count, duration = divmod(duration, unit)
        if count:
            parts.append(f"{count}{names.split()[0]}")
    if duration:
        parts.append(f"{duration / timedelta(milliseconds=1):g}ms")
    return " ".join(parts) or "0s"


def parse_rate(value: object) -> Rate:
    """Text such as "10/s" or "500/15min"."""
    match = _RATE.fullmatch(_tidy(value))
    if not match or not int(match[1]):
        raise InvalidValue(f'{quote(value)} is not a rate. Write it like "10/s" or "500/15min".')
    window = match[2] if match[2] not in _MICROSECONDS else f"1{match[2]}"
    return Rate(int(match[1]), parse_positive_duration(window))


def parse_size(value: object) -> int:
    """Text such as "500MB" or "1.5 GiB", as a number of bytes."""
    text = _tidy(value)
    if re.fullmatch(_NUMBER, text):
        raise InvalidValue(f'{text} has no unit. Write "{text}MB" or "{text}GB".')
    match = _AMOUNT.fullmatch(text)
    size = int(Fraction(match[1]) * _BYTES.get(match[2], 0)) if match else 0
    if not size:
        raise InvalidValue(f'{quote(value)} is not a size. Write it like "500MB" or "2GiB".')
    return size


def _read_duration(value: object) -> int:
    text = _tidy(value)
    if re.fullmatch(_NUMBER, text):
        raise InvalidValue(
            f'{text} has no unit. Write "{text}s" for seconds or "{text}ms" for milliseconds'
            f' (or "{text}min" for minutes).'
        )
    if not _AMOUNTS.fullmatch(text):
        raise InvalidValue(
            f'{quote(value)} is not a duration. Give a timedelta, or text like "5s" or "1h30min".'
        )
    total = Fraction(0)
    for number, unit in _AMOUNT.findall(text):
        if unit not in _MICROSECONDS:
            raise InvalidValue(
                f"{quote(value)} has the unknown unit {quote(unit)}. Use ms, s, min, h, d or w."
            )
        total += Fraction(number) * _MICROSECONDS[unit]
    return round(total)


def _tidy(value: object) -> str:
    """Lower case with single spaces, or nothing for a value that cannot be one of ours."""
    if isinstance(value, int | float) and abs(value) < 1e15:
        return str(value)
    if not isinstance(value, str) or len(value) > _LONGEST_TEXT:
        return ""
    return " ".join(value.lower().split())
