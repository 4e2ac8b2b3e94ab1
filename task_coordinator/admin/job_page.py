"""What the page of one job shows."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import Any

from django.utils.html import format_html
from django.utils.translation import gettext as _

from task_coordinator.admin import display, job_list, params
from task_coordinator.admin.base import CoordinatorAdmin
from task_coordinator.config import registry
from task_coordinator.db import database
from task_coordinator.health.figures import Count, roughly
from task_coordinator.health.reasons import reasons
from task_coordinator.models import Attempt, Dependency, IntervalLock, Job
from task_coordinator.values import instants, masking
from task_coordinator.values.durations import NO_LIMIT, format_duration
from task_coordinator.values.statuses import Status

_ATTEMPTS_SHOWN, _RELATED_SHOWN = 25, 10


def context(admin: CoordinatorAdmin, job: Job, skipped: int) -> dict[str, Any]:
    """`skipped` is how many of the latest attempts to leave out."""
    using = job.database
    with database(using).following_indexes():
        now = database(using).now()
        why, related = reasons(job, now), _related(admin, job, now)
        [row] = job_list.rows(using, [job.pk], now) or [job]
    history = Attempt.objects.using(using).filter(job=job.pk).order_by("-id")
    attempts = list(history[skipped : skipped + _ATTEMPTS_SHOWN + 1])
    has_more, attempts = len(attempts) > _ATTEMPTS_SHOWN, attempts[:_ATTEMPTS_SHOWN]
    repeats_last_attempt = attempts and attempts[0].error == job.error
    return {
        "job": job,
        "title": f"{getattr(row, 'task', None) or job.method} #{job.pk}",
        "badge": display.badge(job.status),
        "progress": display.progress(job.progress),
        "reasons": [
            (
                reason,
                reason.job and display.link(admin.url("job_change", reason.job), f"#{reason.job}"),
            )
            for reason in why
        ],
        "params": display.payload(params.masked(job.method, job.params)),
        "result": job.result is not None and display.payload(masking.masked(job.result)),
        "error": "" if repeats_last_attempt else masking.masked_text(job.error),
        "attempts": [
            {
                "number": attempt.number,
                "badge": display.badge(attempt.status),
                "gist": display.gist(attempt.error),
                "ended": display.relative(attempt.finished_at, now),
                "took": roughly(_between(attempt.started_at, attempt.finished_at)),
                "error": masking.masked_text(attempt.error),
            }
            for attempt in attempts
        ],
        "older_attempts": has_more and f"?skip={skipped + _ATTEMPTS_SHOWN}",
        "timeline": _timeline(job, attempts, now),
        "facts": _facts(admin, job),
        "related": related,
    }


def _timeline(job: Job, attempts: list[Attempt], now: datetime) -> list[dict[str, Any]]:
    events: list[tuple[datetime | None, str, object]] = [(job.created_at, "", _("Created"))]
    for attempt in reversed(attempts):
        if attempt.finished_at != job.finished_at:
            words = {"number": attempt.number, "status": attempt.get_status_display().lower()}
            text = _("Attempt %(number)s %(status)s") % words
            events.append((attempt.finished_at, attempt.status, text))
    events.append((job.run_at, "", _("Due")))
    if job.started_at and (waited := _between(job.run_at, job.started_at)) >= timedelta(0):
        events.append((job.started_at, "running", _("Started, after %s") % roughly(waited)))
    if job.finished_at:
        words = {"status": job.get_status_display()}
        text = "%(status)s"
        if job.started_at and job.started_at >= job.run_at:
            words["time"] = roughly(_between(job.started_at, job.finished_at))
            text = _("%(status)s, after %(time)s")
        events.append((job.finished_at, job.status, text % words))
    elif job.status != Status.RUNNING:
        events.append((job.expires_at, "", _("Expires")))
    return [
        {"tone": tone, "text": text, "at": display.exactly(at), "when": display.relative(at, now)}
        for at, tone, text in events
        if at
    ]


def _facts(admin: CoordinatorAdmin, job: Job) -> list[tuple[str, object]]:
    handler = registry.known().get(job.method)
    retries = handler.retries if handler and job.retries is None else job.retries
    timeout = (handler.timeout or NO_LIMIT) if handler and job.timeout is None else job.timeout
    attempts = {"used": Count(job.attempt), "allowed": Count(max((retries or 0) + 1, job.attempt))}
    facts: list[tuple[str, object]] = [
        (_("Method"), display.link(admin.url("job_changelist", method=job.method), job.method)),
        (
            _("Attempts"),
            attempts["used"] if retries is None else _("%(used)s of %(allowed)s") % attempts,
        ),
        (_("Priority"), job.priority),
    ]
    if timeout is not None:
        facts.append((_("Timeout"), format_duration(timeout) if timeout else _("No limit")))
    schedule = IntervalLock.objects.using(job.database).filter(pk=job.interval_lock_id or 0)
    if job.interval_lock_id and (name := schedule.values_list("name", flat=True).first()):
        url = admin.url("intervallock_change", job.interval_lock_id)
        facts.append((_("Schedule"), display.link(url, name)))
    if job.tick:
        facts.append((_("Tick"), display.exactly(job.tick)))
    for label, key in (
        (_("Idempotency key"), job.idempotency_key),
        (_("Dedupe key"), job.dedupe_key),
        (_("Serial key"), job.serial_key),
    ):
        if key:
            code = format_html("<code>{}</code>", key)
            facts.append((label, display.link(admin.url("job_changelist", q=key), code)))
    return facts


def _related(admin: CoordinatorAdmin, job: Job, now: datetime) -> list[dict[str, Any]]:
    links = Dependency.objects.using(job.database)
    follow_ups = Job.objects.using(job.database).filter(original=job.pk)
    groups: list[tuple[str, Any, dict[str, int]]] = [
        (_("Original"), [job.original_id] if job.original_id else [], {}),
        (_("Follow-ups"), follow_ups.values_list("id", flat=True), {}),
        (
            _("Dependencies"),
            links.filter(job=job.pk).values_list("parent", flat=True),
            {"before": job.pk},
        ),
        (
            _("Dependants"),
            links.filter(parent=job.pk).values_list("job", flat=True),
            {"after": job.pk},
        ),
    ]
    shown = []
    for title, found, everything in groups:
        ids = sorted(found[: _RELATED_SHOWN + 1])
        if jobs := job_list.rows(job.database, ids[:_RELATED_SHOWN], now):
            has_more = everything and len(ids) > _RELATED_SHOWN
            more = has_more and admin.url("job_changelist", **everything)
            shown.append({"title": title, "jobs": [*map(admin.summary, jobs)], "more": more})
    return shown


def _between(start: datetime, end: datetime) -> timedelta:
    return instants.aware(end) - instants.aware(start)
