"""Reads a selection of jobs from a query string, and offers the choices."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.contrib.admin.views.main import ChangeList
from django.utils import timezone
from django.utils.dateparse import parse_datetime
from django.utils.translation import gettext as _

from task_coordinator.admin import display
from task_coordinator.config import registry
from task_coordinator.db import database
from task_coordinator.exceptions import InvalidValue
from task_coordinator.health.selection import STATUSES, Selection
from task_coordinator.models import IntervalLock
from task_coordinator.store.stats import scans
from task_coordinator.values import instants, payloads
from task_coordinator.values.durations import parse_duration
from task_coordinator.values.spelling import quote, suggest
from task_coordinator.values.statuses import Status

FILTERS = ("status", "method", "schedule", "since", "until", "q", "after", "before", "ids")
#: How the admin spells them elsewhere, so that links written that way work.
ALIASES = {
    "status__exact": "status",
    "status__in": "status",
    "method__exact": "method",
    "interval_lock__id__exact": "schedule",
    "id__in": "ids",
}
_NOT_FILTERS = ("p", "o", "e", "all", "_popup", "_to_field", "_facets", "_changelist_filters")
_SCHEDULES_OFFERED = 30


def parse(using: str, query: Mapping[str, Any]) -> Selection:
    """Raises InvalidValue. Ignoring a mistake would let an action reach the wrong jobs."""
    given = {name: query[name].strip() for name in query if name not in _NOT_FILTERS}
    for name, value in given.items():
        if name not in FILTERS:
            raise InvalidValue(f"{quote(name)} is not a filter. {suggest(name, FILTERS)}")
        if not payloads.is_storable(value):
            raise InvalidValue(f"{name}: {quote(value)} has a character that no job can have.")
    given = {name: value for name, value in given.items() if value or name == "ids"}
    method, search = given.get("method", ""), given.get("q", "")
    named = [name for name in registry.entries() if name.lower() == search.lower()]
    if named and not method:
        method, search = search if search in named else named[0], ""
    return Selection(
        using,
        _statuses(given["status"]) if "status" in given else STATUSES,
        method,
        search=search,
        ids=tuple(map(_id, given["ids"].split(","))) if "ids" in given else None,
        **{n: _instant(using, given[n]) for n in ("since", "until") if n in given},  # type: ignore[arg-type]
        **{n: _id(given[n]) for n in ("schedule", "after", "before") if n in given},  # type: ignore[arg-type]
    )


def describe(selection: Selection) -> dict[str, str]:
    """Each filter that is set, in words, by its name in the query string."""
    words = {}
    if selection.statuses != STATUSES:
        labels = ", ".join(str(Status(status).label) for status in selection.statuses)
        words["status"] = _("Status: %s") % labels
    if selection.method:
        words["method"] = _("Method: %s") % selection.method
    if selection.schedule:
        named = IntervalLock.objects.using(selection.using).filter(pk=selection.schedule)
        name = named.values_list("name", flat=True).first()
        words["schedule"] = _("Schedule: %s") % (name or selection.schedule)
    if selection.since:
        words["since"] = _("Ended since %s") % display.to_the_minute(selection.since)
    if selection.until:
        words["until"] = _("Ended before %s") % display.to_the_minute(selection.until)
    if selection.search:
        words["q"] = _("Id or key: %s") % selection.search
    if selection.after:
        words["after"] = _("Dependants of #%s") % selection.after
    if selection.before:
        words["before"] = _("Dependencies of #%s") % selection.before
    if selection.ids is not None:
        words["ids"] = _("Chosen by id")
    return words


@dataclass(frozen=True)
class Filter:
    """A list in the sidebar. Django's own filters would query the table to fill theirs."""

    title: str
    name: str
    options: Mapping[str, str]
    template = "admin/filter.html"

    def choices(self, changelist: ChangeList) -> Iterator[dict[str, Any]]:
        chosen = changelist.params.get(self.name) or None
        also = {"until": None} if self.name == "since" else {}
        for value, label in ((None, _("All")), *self.options.items()):
            yield {
                "selected": value == chosen,
                "query_string": changelist.get_query_string({self.name: value, **also}),
                "display": label,
            }


def sidebar(using: str) -> list[Filter]:
    stored = {method for status in STATUSES for method in scans.methods(using, status)}
    methods = sorted({*stored, *registry.entries()}, key=str.lower)
    schedules = IntervalLock.objects.using(using).order_by("name").values_list("id", "name")
    ends = {
        "5min": _("Last 5 minutes"),
        "1h": _("Last hour"),
        "1d": _("Last 24 hours"),
        "7d": _("Last 7 days"),
    }
    filters = [
        Filter(_("time ended"), "since", ends),
        Filter(_("method"), "method", {method: method for method in methods}),
        Filter(_("schedule"), "schedule", {str(k): v for k, v in schedules[:_SCHEDULES_OFFERED]}),
    ]
    return [choices for choices in filters if choices.options]


def _statuses(text: str) -> tuple[str, ...]:
    given = ["-".join(word.lower().replace("_", " ").split()) for word in text.split(",")]
    for status in given:
        if status not in STATUSES:
            raise InvalidValue(f"{quote(status)} is not a status. {suggest(status, STATUSES)}")
    return tuple(status for status in STATUSES if status in given)


def _id(text: str) -> int:
    digits = text.strip().removeprefix("-")
    if not (digits.isascii() and digits.isdecimal() and len(digits) <= 18 and int(digits)):
        raise InvalidValue(f"{quote(text)} is not an id.")
    return int(text)


def _instant(using: str, text: str) -> datetime:
    """A time, or a duration before now."""
    try:
        if (instant := parse_datetime(text)) is None:
            return database(using).now() - parse_duration(text)
        is_naive = timezone.is_naive(instant)
        return instants.parse_instant(timezone.make_aware(instant) if is_naive else instant)
    except ValueError:
        raise InvalidValue(
            f'{quote(text)} is neither a time, such as "2030-01-31 14:00", nor a duration, such as'
            ' "2h".'
        ) from None
