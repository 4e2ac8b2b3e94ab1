"""The page that answers "is it healthy, and what do I do?"."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.contrib import messages
from django.core.exceptions import BadRequest
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.http import urlencode
from django.utils.translation import gettext as _
from django.views.decorators.http import require_POST

from task_coordinator.admin import charts, display
from task_coordinator.admin.base import CoordinatorAdmin
from task_coordinator.admin.charts import FAILED
from task_coordinator.exceptions import UnknownMethod
from task_coordinator.health.figures import Count, roughly
from task_coordinator.health.methods import MethodHealth
from task_coordinator.health.problems import Problem
from task_coordinator.health.report import MAX_WAIT, Report, report
from task_coordinator.health.selection import Selection
from task_coordinator.store.stats import tallies
from task_coordinator.values import payloads
from task_coordinator.values.statuses import FAILURES, Status

_PROBLEMS_SHOWN, _FAILURES_SHOWN = 6, 5


class OverviewAdmin(CoordinatorAdmin):
    #: As `jobstatus --max-wait`.
    max_wait = MAX_WAIT

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.may(request, "view_job") or self.may(request, "change_job")

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("", self.changelist_view, "changelist"),
            self.route("act/<slug:name>/", require_POST(self.act_view), "act"),
        ]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        self.require(request)
        state, address = report(self.database, self.max_wait), self.url("job_changelist")

        def jobs(**filters: str) -> str:
            return f"{address}?{urlencode(filters)}"

        problems = [(problem, *self._lead(problem)) for problem in state.problems]
        minutes, hours = map(state.throughput.periods, (tallies.MINUTE, tallies.HOUR))
        since = minutes[0].start.isoformat()
        failures = Selection(self.database, FAILURES, since=hours[0].start)
        return self.page(
            request,
            "overview.html",
            title=_("Overview"),
            updated=f"{display.local(state.now):%H:%M:%S %Z}",
            problems=problems[:_PROBLEMS_SHOWN],
            more_problems=problems[_PROBLEMS_SHOWN:],
            has_processors=bool(state.processors),
            tiles=self._tiles(state, jobs),
            charts=[
                charts.chart(_("Last hour, by minute"), minutes, jobs),
                charts.chart(_("Last day, by hour"), hours, jobs),
            ],
            methods=[self._row(method, since, jobs) for method in state.methods],
            failures=self.summaries(request, failures, _FAILURES_SHOWN),
            all_failures=jobs(status=FAILED),
            may_pause=self.may(request, "pause_method"),
            pause_url=self.url("overview_act", "pause"),
            resume_url=self.url("overview_act", "resume"),
        )

    def act_view(self, request: HttpRequest, name: str) -> HttpResponse:
        self.require(request, "pause_method")
        actions = {
            "pause": (self.scheduler.pause, _("Paused %s. Its running jobs go on.")),
            "resume": (self.scheduler.resume, _("Resumed %s.")),
        }
        if name not in actions:
            raise Http404
        (apply, done), method = actions[name], request.POST.get("method", "")
        if not payloads.is_storable(method):
            raise BadRequest("That is not the name of a method.")
        try:
            apply(method)
        except UnknownMethod as error:
            self.message_user(request, str(error), messages.ERROR)
        else:
            self.log(request, method, method, done % method)
            self.message_user(request, done % method, messages.SUCCESS)
        return HttpResponseRedirect(self.url("overview_changelist"))

    def _lead(self, problem: Problem) -> tuple[str, str]:
        """The link that leads to a problem's subject."""
        if problem.job:
            return _("Show the job"), self.url("job_change", problem.job)
        if problem.schedule:
            return _("Show the schedule"), self.url("intervallock_change", problem.schedule)
        return _("Show the jobs"), self.url("job_changelist", **problem.jobs) * bool(problem.jobs)

    def _tiles(self, state: Report, jobs: Callable[..., str]) -> list[tuple[str, str, Count, str]]:
        def total(*statuses: str) -> tuple[Count, str]:
            count = Count.sum(method.jobs[s] for method in state.methods for s in statuses)
            return count, jobs(status=",".join(statuses))

        return [
            (_("Running"), "running", *total(Status.RUNNING)),
            (_("Ready"), "ready", *total(Status.READY)),
            (_("Scheduled"), "scheduled", *total(Status.SCHEDULED)),
            (_("Blocked"), "blocked", *total(Status.BLOCKED)),
            (_("Failed or timed out"), "failed", *total(*FAILURES)),
            (
                _("Processors"),
                "succeeded",
                Count(len(state.processors)),
                self.url("lease_changelist"),
            ),
        ]

    def _row(self, method: MethodHealth, since: str, jobs: Callable[..., str]) -> dict[str, Any]:
        url = jobs(method=method.name)
        hour = "&" + urlencode({"since": since})

        def number(count: Count, status: str, more: str = "") -> str:
            return display.number(count, f"{url}&status={status}{more}", status == FAILED)

        def span(value: timedelta | None, status: str, is_bad: bool = False) -> str:
            if value is None:
                return display.NOTHING
            return display.link(f"{url}&status={status}", roughly(value), "tc-bad" * is_bad)

        wait = method.oldest_wait
        return {
            "name": method.name,
            "url": url,
            "is_paused": method.is_paused,
            "is_unserved": not method.processors,
            "cells": [
                *(number(method.jobs[status], status) for status in (Status.RUNNING, Status.READY)),
                span(wait, method.due_status, wait is not None and wait > self.max_wait),
                *(
                    number(method.jobs[status], status)
                    for status in (Status.SCHEDULED, Status.BLOCKED)
                ),
                number(method.failed, FAILED),
                number(method.succeeded_last_hour, Status.SUCCEEDED, hour),
                number(method.failed_last_hour, FAILED, hour),
                *(span(method.run_time(quantile), Status.SUCCEEDED) for quantile in (0.5, 0.95)),
            ],
        }
