"""Why a job has not ended."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from django.db.models import OuterRef, Subquery
from django.utils.translation import gettext as _

from task_coordinator.config import registry
from task_coordinator.health.figures import roughly
from task_coordinator.health.processors import ProcessorHealth, processors
from task_coordinator.models import Dependency, Job, Pause
from task_coordinator.store.stats import scans
from task_coordinator.values import instants
from task_coordinator.values.spelling import quote
from task_coordinator.values.statuses import FAILURES, Need, Status, Turn

_DEPENDENCIES_NAMED = 5


@dataclass(frozen=True)
class Reason:
    text: str
    #: Whether it will stay so until somebody acts.
    needs_help: bool = False
    #: The job that it waits for.
    job: int | None = None


def reasons(job: Job, now: datetime) -> list[Reason]:
    if job.is_finished:
        return []
    live = [processor for processor in processors(job.database) if processor.is_live]
    if job.status == Status.RUNNING:
        return [*_while_running(job, live)]
    serving = [processor for processor in live if job.method in processor.lease.methods]
    found = [*_for_its_time(job, now), *_for_other_jobs(job), *_for_its_method(job, serving)]
    return found or [_for_a_slot(job, serving)]


def _while_running(job: Job, live: list[ProcessorHealth]) -> Iterator[Reason]:
    if lease := next((p.lease for p in live if p.lease.id == job.processor), None):
        yield Reason(_("It is running on %(processor)s.") % {"processor": lease})
    else:
        text = _("Its processor has gone. One that knows the method will record a timeout.")
        yield Reason(text, needs_help=True)
    if job.cancel_requested:
        yield Reason(_("It has been cancelled, and ends once its handler has stopped."))


def _for_its_time(job: Job, now: datetime) -> Iterator[Reason]:
    if (due := instants.aware(job.run_at)) > now:
        text = _("It is due again in %(time)s.") if job.started_at else _("It is due in %(time)s.")
        yield Reason(text % {"time": roughly(due - now)})


def _for_other_jobs(job: Job) -> Iterator[Reason]:
    jobs = Job.objects.using(job.database)
    if job.status == Status.BLOCKED and job.turn:
        holder = jobs.filter(serial_key=job.serial_key, turn=Turn.HELD).values_list("id", flat=True)
        text = _("It is in line for the serial key %(key)s.") % {"key": quote(job.serial_key)}
        yield Reason(text, job=next(iter(holder), None))
    elif job.waits_for_other_jobs:
        unmet = Dependency.objects.using(job.database).filter(job=job.pk).exclude(state=Need.MET)
        status = Subquery(jobs.filter(id=OuterRef("parent")).values("status"))
        failed = unmet.alias(status=status).filter(needs_success=True, status__in=FAILURES)
        if parents := failed.values_list("parent", flat=True)[:_DEPENDENCIES_NAMED]:
            text = _("It waits for a job that did not succeed. Retry that one, or cancel this one.")
            yield from (Reason(text, needs_help=True, job=parent) for parent in parents)
            return
        for parent in unmet.values_list("parent", flat=True)[:_DEPENDENCIES_NAMED]:
            yield Reason(_("It waits for another job to end."), job=parent)


def _for_its_method(job: Job, serving: list[ProcessorHealth]) -> Iterator[Reason]:
    if Pause.objects.using(job.database).filter(method=job.method).exists():
        yield Reason(_("Its method is paused. Resume it on the overview."), needs_help=True)
    if not serving:
        text = _("No live processor serves its method. Start one with manage.py runprocessor.")
        yield Reason(text, needs_help=True)


def _for_a_slot(job: Job, serving: list[ProcessorHealth]) -> Reason:
    handler = registry.declared(job.method) if job.method in registry.entries() else None
    if handler and handler.concurrency:
        scan = scans.Scan(job.database, Status.RUNNING, [job.method], each=handler.concurrency)
        if scan.counts().get(job.method) == handler.concurrency:
            text = _("Its method is at its concurrency limit of %(limit)s.")
            return Reason(text % {"limit": handler.concurrency})
    if all(processor.running >= processor.lease.slots for processor in serving):
        return Reason(_("Every slot of the processors that serve its method is in use."))
    if handler and (rate := handler.rate_limit):
        text = _("Its method is limited to %(count)s jobs in %(window)s.")
        return Reason(text % {"count": rate.count, "window": roughly(rate.window)})
    return Reason(_("It is due, and waits for its turn."))
