"""Schedules, with the outcome of their last runs."""

from __future__ import annotations

from datetime import datetime
from itertools import accumulate

from django.db.models import OuterRef, QuerySet, Subquery
from django.utils.translation import gettext as _

from task_coordinator.exceptions import InvalidValue
from task_coordinator.models import IntervalLock, Job
from task_coordinator.values import instants


def with_last_run(schedules: QuerySet[IntervalLock]) -> QuerySet[IntervalLock]:
    """Adds `last_run`, an id, and `last_status`. It leaves the params unread."""
    last = Job.objects.filter(interval_lock=OuterRef("pk")).order_by("-tick")
    return schedules.defer("params").annotate(
        last_run=Subquery(last.values("pk")[:1]), last_status=Subquery(last.values("status")[:1])
    )


def rule_in_words(schedule: IntervalLock) -> str:
    try:
        return str(schedule.rule)
    except InvalidValue as error:
        return _("Not a valid rule: %(error)s") % {"error": error}


def next_ticks(schedule: IntervalLock, now: datetime, count: int) -> list[datetime]:
    try:
        rule = schedule.rule
        stored = instants.aware(schedule.next_run_at)
        first = stored if stored > now and not schedule.paused else rule.next_after(now)
        return [*accumulate(range(count - 1), lambda at, _: rule.next_after(at), initial=first)]
    except (InvalidValue, OverflowError):
        return []
