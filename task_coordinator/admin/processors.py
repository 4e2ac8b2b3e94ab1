"""The list of processors."""

from __future__ import annotations

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.translation import gettext as _

from task_coordinator.admin import display
from task_coordinator.admin.base import CoordinatorAdmin
from task_coordinator.db import database
from task_coordinator.health.processors import processors

_METHODS_SHOWN = 8


class ProcessorAdmin(CoordinatorAdmin):
    def get_urls(self) -> list[URLPattern]:
        return [self.route("", self.changelist_view, "changelist")]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        self.require(request)
        with database(self.database).following_indexes():
            found, now = processors(self.database), database(self.database).now()
        jobs, rows = self.url("job_changelist"), []
        for processor in found:
            lease, used = processor.lease, processor.slots_in_use
            slots = _("%(used)s of %(slots)s") % {"used": used, "slots": lease.slots}
            # Whoever serves a method serves its follow-ups.
            methods = [method for method in lease.methods if ":" not in method]
            live, gone = display.badge("succeeded", _("Live")), display.badge("failed", _("Gone"))
            rows.append(
                {
                    "lease": lease,
                    "badge": live if processor.is_live else gone,
                    "slots": display.meter(used, lease.slots, slots),
                    "methods": methods[:_METHODS_SHOWN],
                    "more_methods": methods[_METHODS_SHOWN:],
                    "heartbeat": display.relative(lease.heartbeat_at, now),
                    "started": display.relative(lease.started_at, now),
                }
            )
        return self.page(request, "processors.html", title=_("Processors"), rows=rows, jobs=jobs)
