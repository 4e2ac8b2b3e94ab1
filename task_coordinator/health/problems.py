"""What is wrong, in plain words, and what to do about it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from task_coordinator.config import definitions, registry
from task_coordinator.config.conf import conf
from task_coordinator.exceptions import InvalidValue
from task_coordinator.health import snapshots
from task_coordinator.health.figures import Count, roughly
from task_coordinator.health.methods import MethodHealth
from task_coordinator.health.processors import ProcessorHealth
from task_coordinator.models import IntervalLock
from task_coordinator.store.stats import scans
from task_coordinator.values.spelling import quote
from task_coordinator.values.statuses import FAILURES, Status

KINDS = (
    "refused",
    "unserved",
    "abandoned",
    "long-wait",
    "blocked",
    "undeclared",
    "stalled",
    "old-snapshot",
)
#: The most jobs that are checked for a failed dependency, and the most schedules that are named.
_CHECKED, _NAMED = 10_000, 5


@dataclass(frozen=True)
class Problem:
    kind: str
    message: str
    cure: str
    #: What it is about: a filter of the admin's list of jobs, or one job, or a schedule.
    jobs: dict[str, str] = field(default_factory=dict)
    job: int | None = None
    schedule: int | None = None


def find(
    using: str,
    now: datetime,
    max_wait: timedelta,
    methods: list[MethodHealth],
    live: list[ProcessorHealth],
) -> list[Problem]:
    found = [
        *(problem for method in methods for problem in _of_method(method, max_wait)),
        *_refused(live),
        *_blocked(using, methods),
        *_undeclared(using, live),
        *_stalled(using, now, live),
        *_old_snapshot(using, now, max_wait),
    ]
    return sorted(found, key=lambda problem: KINDS.index(problem.kind))


def _refused(live: list[ProcessorHealth]) -> Iterator[Problem]:
    cure = _("Remove the cause in the database. The processor keeps trying.")
    for lease in (processor.lease for processor in live):
        for fault in lease.faults:
            message = _("On %(processor)s: %(fault)s") % {"processor": lease, "fault": fault}
            yield Problem("refused", message, cure)


def _of_method(method: MethodHealth, max_wait: timedelta) -> Iterator[Problem]:
    running, wait = method.jobs[Status.RUNNING], method.oldest_wait or timedelta(0)
    words = {"method": quote(method.name), "due": method.due, "running": running}
    words["wait"] = roughly(wait)
    due = {"method": method.name, "status": method.due_status}
    if method.due and not method.processors:
        message = ngettext(
            "No live processor serves %(method)s, and %(due)s job has been due for %(wait)s.",
            "No live processor serves %(method)s, and %(due)s jobs are due, for up to %(wait)s.",
            method.due.value,
        )
        yield Problem("unserved", message % words, _how_to_serve(method.name), due)
    elif wait > max_wait:
        message = _("The oldest due job of %(method)s has waited %(wait)s.")
        yield Problem("long-wait", message % words, _how_to_hasten(method), due)
    if running and not method.processors:
        message = ngettext(
            "%(running)s job of %(method)s was running in a processor that has gone.",
            "%(running)s jobs of %(method)s were running in a processor that has gone.",
            running.value,
        )
        cure = _("The next processor that knows the method will record a timeout.")
        yield Problem("abandoned", message % words, cure, due | {"status": Status.RUNNING})


def _how_to_serve(method: str) -> str:
    if method.partition(":")[0] in registry.entries():
        return _("Start one with manage.py runprocessor.")
    return _("It is not in JOB_HANDLERS here. Declare it, or cancel its jobs.")


def _how_to_hasten(method: MethodHealth) -> str:
    if method.is_paused:
        return _("The method is paused. Resume it.")
    if method.name in registry.entries() and registry.declared(method.name).is_limited:
        return _("Raise its concurrency or rate_limit, or add processors or slots.")
    return _("Add processors or slots, or find what keeps them busy.")


def _blocked(using: str, methods: list[MethodHealth]) -> Iterator[Problem]:
    blocked, failed = (
        Count.sum(method.jobs[status] for method in methods for status in statuses)
        for statuses in ([Status.BLOCKED], FAILURES)
    )
    # No index joins the two, so the search starts from whichever there are fewer of.
    are_fewer_blocked = (blocked.is_capped, blocked.value) < (failed.is_capped, failed.value)
    starts = [Status.BLOCKED] if are_fewer_blocked else FAILURES
    links = []
    for status in starts if blocked and failed else ():
        names = [method.name for method in methods if method.jobs[status]]
        each = max(_CHECKED // max(len(names), 1), 1000)
        scan = scans.Scan(using, status, names, each=each, total=2 * _CHECKED)
        links += scan.blocked_by_failures(_CHECKED + 1)
    if not links:
        return
    count = Count(len({job for job, _parent in links}), len(links) > _CHECKED)
    parents = sorted({parent for _job, parent in links})
    message = ngettext(
        "%(count)s job is blocked by a failure, and waits for %(parents)s.",
        "%(count)s jobs are blocked by a failure, and wait for %(parents)s.",
        count.value,
    )
    named = _listing([f"#{pk}" for pk in parents[:_NAMED]], len(parents))
    cure = _("Retry the job that failed, or cancel those that wait for it.")
    yield Problem("blocked", message % {"count": count, "parents": named}, cure, job=parents[0])


def _undeclared(using: str, live: list[ProcessorHealth]) -> Iterator[Problem]:
    declared = {name for processor in live for name in processor.lease.schedules}
    stored = IntervalLock.objects.using(using).filter(declared_by__isnull=False, paused=False)
    orphans = [row for row in stored.values_list("name", "id") if row[0] not in declared]
    for is_ours, cure in (
        (True, _("Start a processor with these settings.")),
        (False, _("If it was taken out of JOB_SCHEDULES on purpose, delete it.")),
    ):
        if rows := sorted(row for row in orphans if (row[0] in definitions.entries()) == is_ours):
            message = ngettext(
                "No live processor declares the schedule %(names)s, so it does not tick.",
                "No live processor declares the schedules %(names)s, so they do not tick.",
                len(rows),
            )
            names = _listing([quote(name) for name, _pk in rows[:_NAMED]], len(rows))
            yield Problem("undeclared", message % {"names": names}, cure, schedule=rows[0][1])


def _stalled(using: str, now: datetime, live: list[ProcessorHealth]) -> Iterator[Problem]:
    declared = {name for processor in live for name in processor.lease.schedules}
    late = IntervalLock.objects.using(using).filter(
        paused=False, next_run_at__lt=now - conf().lease
    )
    # Under "all" a tick waits for the run before it, which is as it should be.
    late = late.exclude(catch_up="all") if live else late
    schedules = late.defer("params").order_by("next_run_at")[:100]
    for schedule in [s for s in schedules if s.declared_by is None or s.name in declared][:_NAMED]:
        try:
            schedule.rule  # noqa: B018
            cure = _how_to_serve(schedule.method)
        except InvalidValue as error:
            cure = _("Correct its rule: %(error)s") % {"error": error}
        message = _("No live processor has ticked the schedule %(name)s, which is due.")
        message %= {"name": quote(schedule.name)}
        yield Problem("stalled", message, cure, schedule=schedule.pk)


def _old_snapshot(using: str, now: datetime, max_age: timedelta) -> Iterator[Problem]:
    if not (holder := snapshots.harmful_holder(using, now, max_age)):
        return
    who, cure = {
        "session": (
            _("PostgreSQL session %(name)s"),
            _("End its transaction, or run SELECT pg_terminate_backend(%(name)s)."),
        ),
        "prepared": (_("the prepared transaction %(name)s"), _("Commit it or roll it back.")),
        "slot": (
            _("the replication slot %(name)s"),
            _("End the long query on its standby, or drop the slot if that has gone."),
        ),
    }[holder.kind]
    age = _("%(count)s transactions") % {"count": Count(holder.transactions)}
    message = _("An old snapshot holds back vacuum, which slows jobs: %(who)s, for %(age)s.") % {
        "who": who % vars(holder) + (f" ({holder.application})" if holder.application else ""),
        "age": age if holder.age is None else roughly(holder.age),
    }
    yield Problem("old-snapshot", message, cure % vars(holder))


def _listing(names: list[str], total: int) -> str:
    words = {"names": ", ".join(names), "more": Count(total - len(names))}
    return _("%(names)s and %(more)s more") % words if words["more"] else ", ".join(names)
