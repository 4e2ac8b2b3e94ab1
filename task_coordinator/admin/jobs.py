"""The admin of jobs. Nothing here edits a row: every change is one of the API's transitions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin import helpers
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from task_coordinator.admin import display, job_filters, job_page
from task_coordinator.admin.base import CoordinatorAdmin
from task_coordinator.admin.forms import JobForm
from task_coordinator.admin.job_actions import ACTIONS, DELETE, Action, ActionView
from task_coordinator.admin.job_list import JobList
from task_coordinator.db import database
from task_coordinator.health.figures import roughly
from task_coordinator.values import instants
from task_coordinator.values.statuses import Status

_FORM = [
    (None, {"fields": ["method", "params", "delay", "run_at"]}),
    (_("Options"), {"fields": ["priority", "timeout", "expires"], "classes": ["collapse"]}),
    (
        _("Keys"),
        {"fields": ["idempotency_key", "dedupe_key", "serial_key"], "classes": ["collapse"]},
    ),
]


def _on_the_list(action: Action, description: Any) -> Callable[..., HttpResponse]:
    @admin.action(description=description, permissions=[action.name])
    def ask(self: JobAdmin, request: HttpRequest, queryset: object) -> HttpResponse:
        query = request.GET.copy()
        if request.POST.get("select_across", "0").lower() in ("", "0", "false"):
            query = _only(*request.POST.getlist(helpers.ACTION_CHECKBOX_NAME))
        return ActionView(self, request, action, query).respond(False, request.get_full_path())

    return ask


def _only(*ids: str) -> QueryDict:
    query = QueryDict(mutable=True)
    query["ids"] = ",".join(ids)
    return query


class JobAdmin(CoordinatorAdmin):
    list_display = ["job", "state", "attempt", "when", "took"]
    list_per_page = 50
    sortable_by = ()
    search_fields = ["id"]
    search_help_text = _("An id, a method, or a whole idempotency, dedupe or serial key.")
    actions = ["retry_selected", "run_selected", "cancel_selected", "delete_selected"]

    retry_selected = _on_the_list(ACTIONS["retry"], _("Retry selected jobs"))
    run_selected = _on_the_list(ACTIONS["run"], _("Run selected jobs now"))
    cancel_selected = _on_the_list(ACTIONS["cancel"], _("Cancel selected jobs"))
    delete_selected = _on_the_list(DELETE, _("Delete selected jobs"))

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "add_job")

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.may(request, "delete_job")

    def has_retry_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "retry_job")

    def has_run_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "run_job")

    def has_cancel_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "cancel_job")

    def get_urls(self) -> list[URLPattern]:
        view: Any = partial(self.act_view)
        # Each batch commits by itself, under ATOMIC_REQUESTS too.
        for alias in connections:
            view = transaction.non_atomic_requests(alias)(view)
        return [self.route("act/<slug:name>/", view, "act"), *super().get_urls()]

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[JobList]:
        return JobList

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        """For the autocomplete fields of other models."""
        digits = search_term.strip().lstrip("#")
        found = queryset.filter(id=int(digits) if digits.isdecimal() else 0)
        return found.only("method").order_by("id"), False

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        query = request.GET.copy()
        for alias in job_filters.ALIASES.keys() & query.keys():
            query.setlist(job_filters.ALIASES[alias], query.pop(alias))
        request.GET = query  # type: ignore[assignment]
        return super().changelist_view(request, {"title": _("Jobs"), **(extra_context or {})})

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        self.require(request)
        if request.method == "POST":
            raise PermissionDenied
        with database(self.database).following_indexes():
            job = self.get_object(request, object_id)
        if job is None:
            message = gettext("There is no job %s. It may have been pruned or deleted.")
            self.message_user(request, message % object_id, messages.WARNING)
            return HttpResponseRedirect(self.url("job_changelist"))
        buttons = [
            (action, self.url("job_act", action.name, ids=job.pk))
            for action in ACTIONS.values()
            if job.status in action.statuses and self.may(request, action.permission)
        ]
        skip = request.GET.get("skip", "")[:9]
        context = job_page.context(self, job.pin(), int(skip) if skip.isdecimal() else 0) | (
            extra_context or {}
        )
        return self.page(request, "job/job.html", buttons=buttons, **context)

    def delete_view(
        self, request: HttpRequest, object_id: str, extra_context: Any = None
    ) -> HttpResponse:
        return ActionView(self, request, DELETE, _only(object_id)).respond(request.method == "POST")

    def act_view(self, request: HttpRequest, name: str) -> HttpResponse:
        if name not in ACTIONS:
            raise Http404
        view = ActionView(self, request, ACTIONS[name], request.GET)
        return view.respond(request.method == "POST")

    def add_view(
        self, request: HttpRequest, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        if not self.has_add_permission(request):
            raise PermissionDenied
        form = JobForm(
            request.POST if request.method == "POST" else None, initial=request.GET.dict()
        )
        if not form.is_valid():
            fields = helpers.AdminForm(form, _FORM, {})  # type: ignore[arg-type]
            return self.page(request, "job/add.html", title=_("Schedule a job"), form=fields)
        began = database(self.database).now()
        job = self.scheduler.schedule(**form.arguments())
        if instants.aware(job.created_at) < began:
            message = gettext("The job %s already has that key, so no job was added.") % job
            given = form.cleaned_data
            if given["dedupe_key"] and not job.is_finished and job.params == given["params"]:
                message += " " + gettext("It will run with these params.")
            self.log(request, job.pk, job, message)
            self.message_user(request, message, messages.WARNING)
        else:
            self.log_addition(request, job, [{"added": {}}])
            self.message_user(request, gettext("Scheduled %s.") % job, messages.SUCCESS)
        can_see = self.has_view_permission(request)
        return HttpResponseRedirect(self.url("job_change", job.pk) if can_see else request.path)

    # These take the jobs of `job_list.rows`.

    def summary(self, job: Any) -> dict[str, SafeString]:
        name = display.link(self.url("job_change", job.pk), self.job(job))
        return {"name": name, "state": self.state(job), "when": self.when(job)}

    @admin.display(description=_("job"))
    def job(self, job: Any) -> SafeString:
        return format_html('{} <span class="tc-id">#{}</span>', job.task or job.method, job.pk)

    @admin.display(description=_("status"))
    def state(self, job: Any) -> SafeString:
        is_stopping = job.status == Status.RUNNING and job.cancel_requested
        badge = display.badge(job.status, _("Cancelling") if is_stopping else None)
        if job.gist:
            return format_html('{0} <span class="tc-gist" title="{1}">{1}</span>', badge, job.gist)
        return format_html(
            "{} {}", badge, "" if job.is_finished else display.progress(job.progress)
        )

    @admin.display(description=_("when"))
    def when(self, job: Any) -> SafeString:
        event, instant = _("Due"), job.run_at
        if job.is_finished:
            event, instant = _("Ended"), job.finished_at
        elif job.status == Status.RUNNING:
            event, instant = _("Started"), job.started_at
        time = display.relative(instant, job.now)
        return format_html('<span class="tc-none">{}</span> {}', event, time)

    @admin.display(description=_("ran for"))
    def took(self, job: Any) -> str:
        end = job.now if job.status == Status.RUNNING else job.finished_at
        if not (end and job.started_at):
            return display.NOTHING
        return roughly(instants.aware(end) - instants.aware(job.started_at))
