"""The admin of schedules. Those from the settings can be paused and run, but not edited."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.safestring import SafeString
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_POST

from task_coordinator.admin import display, params
from task_coordinator.admin.base import CoordinatorAdmin
from task_coordinator.admin.forms import ScheduleForm
from task_coordinator.config import definitions
from task_coordinator.db import database
from task_coordinator.exceptions import CoordinatorError
from task_coordinator.health import schedules
from task_coordinator.health.figures import Count
from task_coordinator.health.selection import Selection
from task_coordinator.models import IntervalLock
from task_coordinator.values.durations import format_duration

_TICKS_SHOWN, _RUNS_SHOWN = 5, 10


@dataclass(frozen=True)
class Control:
    label: Any
    permission: str
    apply: Callable[[IntervalLock], object]
    done: Any


CONTROLS = {
    "pause": Control(_("Pause"), "pause", IntervalLock.pause, _("Paused %s.")),
    "resume": Control(_("Resume"), "pause", IntervalLock.resume, _("Resumed %s.")),
    "run": Control(_("Run now"), "run", IntervalLock.run_now, _("Added a run of %s.")),
}


def _on_the_list(name: str, description: Any) -> Callable[..., None]:
    @admin.action(description=description, permissions=[CONTROLS[name].permission])
    def apply(self: ScheduleAdmin, request: HttpRequest, chosen: QuerySet[IntervalLock]) -> None:
        self.control(request, CONTROLS[name], list(chosen))

    return apply


class ScheduleAdmin(CoordinatorAdmin):
    form = ScheduleForm
    list_display = ["name", "method", "rule", "next_tick", "last_run", "skipped", "source"]
    list_per_page = 50
    search_fields = ["name", "method"]
    ordering = ["name"]
    actions = ["pause_selected", "resume_selected", "run_selected"]
    fieldsets = [
        (None, {"fields": ["name", "method", "params"]}),
        (_("On an interval"), {"fields": ["interval", "offset"]}),
        (_("Or by the calendar"), {"fields": ["cron", "timezone"]}),
        (_("Options"), {"fields": ["catch_up", "timeout", "priority"]}),
    ]

    pause_selected = _on_the_list("pause", _("Pause selected schedules"))
    resume_selected = _on_the_list("resume", _("Resume selected schedules"))
    run_selected = _on_the_list("run", _("Run selected schedules now"))

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "add_intervallock")

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        is_declared = obj and (obj.declared_by is not None or obj.name in definitions.entries())
        return not is_declared and self.may(request, "change_intervallock")

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        # One that has left the settings can go. Any other would be back with the next processor.
        is_declared = obj and obj.name in definitions.entries()
        return not is_declared and self.may(request, "delete_intervallock")

    def has_pause_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "pause_intervallock")

    def has_run_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "run_intervallock")

    def lookup_allowed(self, lookup: str, value: str, request: Any = None) -> bool:
        # A filter such as params__token__startswith would spell out a masked value.
        return not lookup.startswith("params") and super().lookup_allowed(lookup, value, request)

    def get_urls(self) -> list[URLPattern]:
        view = require_POST(self.control_view)
        return [self.route("<int:pk>/act/<slug:name>/", view, "act"), *super().get_urls()]

    def get_queryset(self, request: HttpRequest) -> QuerySet[IntervalLock]:
        return schedules.with_last_run(super().get_queryset(request))

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        changelist = super().get_changelist_instance(request)
        changelist.title = changelist.title if changelist.is_popup else gettext("Schedules")
        now = database(self.database).now()
        for schedule in changelist.result_list:
            schedule.now = now
        return changelist

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        if obj is None or self.has_change_permission(request, obj):
            return self.fieldsets
        # Django would print the params of a read-only form unmasked.
        fields = ["method", "masked_params", "catch_up", "time_limit", "priority"]
        return [(None, {"fields": fields})]

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        return ["masked_params", "time_limit"]

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        obj.pk = self.scheduler.every(**form.arguments()).pk

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        # Read again, as a form with errors has written its values into its instance.
        if (obj := kwargs.get("obj")) and (stored := self.get_object(request, str(obj.pk))):
            context |= {"title": stored.name, "subtitle": None, **self._state(request, stored)}
        return super().render_change_form(request, context, *args, **kwargs)

    def control_view(self, request: HttpRequest, pk: int, name: str) -> HttpResponse:
        if name not in CONTROLS:
            raise Http404
        self.require(request, f"{CONTROLS[name].permission}_intervallock")
        if schedule := self.get_object(request, str(pk)):
            self.control(request, CONTROLS[name], [schedule])
        return HttpResponseRedirect(self.url("intervallock_change", pk))

    def control(self, request: HttpRequest, control: Control, chosen: list[IntervalLock]) -> None:
        done, refusals = [], []
        for schedule in chosen:
            try:
                control.apply(schedule.pin())
            except CoordinatorError as error:
                refusals.append(str(error))
            else:
                done.append(schedule.name)
                self.log(request, schedule.pk, schedule, control.done % schedule)
        if done:
            several = gettext("%s schedules") % Count(len(done))
            names = several if len(done) > 5 else ", ".join(done)
            self.message_user(request, control.done % names, messages.SUCCESS)
        for refusal in refusals[:5]:
            self.message_user(request, refusal, messages.ERROR)

    def _state(self, request: HttpRequest, schedule: Any) -> dict[str, Any]:
        now = database(self.database).now()
        runs = Selection(self.database, schedule=schedule.pk)
        return {
            "schedule": schedule,
            "rule": self.rule(schedule),
            "last_run": self.last_run(schedule),
            "ticks": [
                (display.with_weekday(tick), display.relative(tick, now))
                for tick in schedules.next_ticks(schedule, now, _TICKS_SHOWN)
            ],
            "runs": self.summaries(request, runs, _RUNS_SHOWN),
            "all_runs": self.url("job_changelist", schedule=schedule.pk),
            "buttons": [
                (CONTROLS[name].label, self.url("intervallock_act", schedule.pk, name))
                for name in ("resume" if schedule.paused else "pause", "run")
                if self.may(request, f"{CONTROLS[name].permission}_intervallock")
            ],
        }

    @admin.display(description=_("rule"))
    def rule(self, schedule: IntervalLock) -> str:
        return schedules.rule_in_words(schedule)

    @admin.display(description=_("next tick"), ordering="next_run_at")
    def next_tick(self, schedule: Any) -> SafeString:
        if schedule.paused:
            return display.badge("paused", _("Paused"))
        return display.relative(schedule.next_run_at, schedule.now)

    @admin.display(description=_("last run"))
    def last_run(self, schedule: Any) -> SafeString:
        if schedule.last_run is None:
            return display.NOTHING
        url = self.url("job_change", schedule.last_run)
        return display.link(url, display.badge(schedule.last_status))

    @admin.display(description=_("defined"))
    def source(self, schedule: IntervalLock) -> str:
        return gettext("At run time") if schedule.declared_by is None else gettext("In settings")

    @admin.display(description=_("params"))
    def masked_params(self, schedule: IntervalLock) -> SafeString:
        return display.payload(params.masked(schedule.method, schedule.params))

    @admin.display(description=_("timeout"))
    def time_limit(self, schedule: IntervalLock) -> str:
        if schedule.timeout is None:
            return self.get_empty_value_display()
        return format_duration(schedule.timeout) if schedule.timeout else gettext("No limit")
