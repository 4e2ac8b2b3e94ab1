"""When a schedule ticks. Everything here is a pure function of the instant that it is given."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache, lru_cache
from typing import TypeAlias
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from task_coordinator.exceptions import InvalidValue
from task_coordinator.values.durations import format_duration
from task_coordinator.values.spelling import quote, suggest

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_SHORTHANDS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_DAYS = ("sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday")
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_DAY_NUMBERS = {day[:3]: n for n, day in enumerate(_DAYS)} | {str(n): n % 7 for n in range(8)}
_RANGES = {
    "minute": "0-59",
    "hour": "0-23",
    "day of month": "a day that the month has, or L for its last",
    "month": "1-12 or jan-dec",
    "day of week": "0-7 or sun-sat",
}
_LONGEST_CRON = 500


@dataclass(frozen=True)
class Interval:
    """Ticks on whole intervals since the Unix epoch, plus an offset."""

    length: timedelta
    offset: timedelta = timedelta(0)

    def next_after(self, instant: datetime) -> datetime:
        origin = EPOCH + self.offset
        return origin + ((instant - origin) // self.length + 1) * self.length

    def __str__(self) -> str:
        offset = f", offset by {format_duration(self.offset)}" if self.offset else ""
        return f"Every {format_duration(self.length)}{offset}"


@dataclass(frozen=True)
class Cron:
    """Ticks at the local times of a crontab line, as `parse_cron` returns it."""

    fields: str
    zone: ZoneInfo

    def next_after(self, instant: datetime) -> datetime:
        return _next_cron_tick(self, instant.astimezone(UTC).replace(microsecond=0))

    def __str__(self) -> str:
        return f"{CronSim(self.fields, EPOCH).explain()} ({self.zone.key})"


Rule: TypeAlias = Interval | Cron


def latest_tick(rule: Rule, first: datetime, until: datetime) -> datetime:
    """The last tick from `first`, which is one, up to `until`. It takes logarithmic time."""
    while (following := rule.next_after(first)) <= until:
        middle = following + (until - following) / 2
        if (later := rule.next_after(middle)) <= until:
            first = later
        else:
            first, until = following, middle
    return first


def parse_cron(value: object) -> str:
    """A crontab's five fields or a shorthand, in the spelling that cronsim reads."""
    if not isinstance(value, str) or len(value) > _LONGEST_CRON:
        raise InvalidValue(f'{quote(value)} is not a cron line, such as "0 9 * * mon-fri".')
    return _parse_cron(value)


def parse_zone(value: object) -> ZoneInfo:
    name = str(value)[:100] if isinstance(value, str | tzinfo) else quote(value)
    if zone := _zones().get(name.strip().replace(" ", "_").lower()):
        return ZoneInfo(zone)
    raise InvalidValue(f"unknown time zone {quote(name)}. {suggest(name, _zones().values())}")


@cache
def _zones() -> dict[str, str]:
    # "localtime" is whatever the host is set to, so two processors could disagree.
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


@lru_cache(maxsize=4096)
def _parse_cron(written: str) -> str:
    text = re.sub(" ?([,/-]) ?", r"\1", " ".join(written.lower().split()))
    if text.startswith("@"):
        if text not in _SHORTHANDS:
            raise InvalidValue(f"unknown shorthand {quote(written)}. {suggest(text, _SHORTHANDS)}")
        return _SHORTHANDS[text]
    fields = re.sub("[a-z]{4,}", _abbreviate, text).split()
    if len(fields) != 5:
        raise InvalidValue(
            f"{quote(written)} needs five fields (minute, hour, day of month, month, day of week),"
            f" not {len(fields)}. For seconds, use an interval."
        )
    for field, most in zip(fields, (60, 24), strict=False):
        # cron reads */90 as minute 0 of every hour, which is never what was meant.
        if any(int(step) > most for step in re.findall("/([0-9]+)", field)):
            raise InvalidValue(f"{quote(written)} has a step of more than {most}. Use an interval.")
    fields[4] = ",".join(map(_unwrap_days, fields[4].split(",")))
    text = " ".join(fields)
    try:
        next(CronSim(text, EPOCH))
    except CronSimError as error:
        field = str(error).removeprefix("Bad ").replace("-", " ")
        cure = f"Use {_RANGES[field]}, and write a range from low to high."
        raise InvalidValue(f"{quote(written)} has an impossible {field}. {cure}") from None
    except StopIteration:
        raise InvalidValue(f"{quote(written)} names a date that never comes.") from None
    return text


def _abbreviate(word: re.Match[str]) -> str:
    is_name = any(name.startswith(word[0]) for name in (*_DAYS, *_MONTHS))
    return word[0][:3] if is_name else word[0]


def _unwrap_days(term: str) -> str:
    """Spells out a range that runs past the week's end, such as sat-sun."""
    match = re.fullmatch(r"(\w+)-(\w+)(?:/([1-7]))?", term)
    if not match or match[1] not in _DAY_NUMBERS or match[2] not in _DAY_NUMBERS:
        return term
    first, last = _DAY_NUMBERS[match[1]], _DAY_NUMBERS[match[2]]
    if first <= last and match[1] != "7":
        return term
    days = range(first, first + (last - first) % 7 + 1, int(match[3] or 1))
    return ",".join(str(day % 7) for day in days)


@lru_cache(maxsize=4096)
def _next_cron_tick(cron: Cron, instant: datetime) -> datetime:
    # cronsim gets a clock that never changes: across a change it can go back, or miss a tick.
    local = instant.astimezone(cron.zone)
    repeated = local.replace(fold=1).astimezone(UTC) - local.replace(fold=0).astimezone(UTC)
    later: list[datetime] = []
    for reading in CronSim(cron.fields, local.replace(tzinfo=None) - repeated):
        ticks = _ticks_at(cron, reading.replace(tzinfo=cron.zone))
        later += [tick for tick in ticks if tick > instant]
        if ticks and ticks[0] > instant:
            return min(later)
    raise InvalidValue(f"{quote(cron.fields)} has no further tick.")


def _ticks_at(cron: Cron, local: datetime) -> list[datetime]:
    """The ticks for a local time, which a clock change may repeat or leave out."""
    minute, hour, *_ = cron.fields.split()
    first, second = (local.replace(fold=fold).astimezone(UTC) for fold in (0, 1))
    if first <= second:
        return [first, second] if "*" in minute + hour else [first]
    if hour == "*":
        return []
    change = second
    while change.astimezone(cron.zone).utcoffset() == local.replace(fold=0).utcoffset():
        change += timedelta(minutes=1)
    # Where the clocks jump to midnight, the day's tick has to come before the jump.
    is_same_day = change.astimezone(cron.zone).date() == local.date()
    return [change if is_same_day else change - timedelta(seconds=1)]
