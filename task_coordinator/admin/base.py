"""What the four admins share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponseBase
from django.template.response import TemplateResponse
from django.urls import NoReverseMatch, URLPattern, path, reverse
from django.utils.functional import Promise
from django.utils.http import urlencode
from django.utils.safestring import SafeString

from task_coordinator.admin import job_list
from task_coordinator.db import database
from task_coordinator.health.selection import Selection
from task_coordinator.models import Job
from task_coordinator.scheduler import Scheduler


class CoordinatorAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """Read-only, until a subclass says otherwise."""

    #: The alias of the database. By default the one that jobs are written to, never a replica.
    using: str | None = None
    show_facets = admin.ShowFacets.NEVER

    class Media:
        css = {"all": ["task_coordinator/admin.css"]}
        js = ["task_coordinator/admin.js"]

    @property
    def scheduler(self) -> Scheduler:
        return Scheduler(self.using)

    @property
    def database(self) -> str:
        return self.scheduler.database

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return super().get_queryset(request).using(self.database)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def may(self, request: HttpRequest, codename: str) -> bool:
        return bool(request.user.has_perm(f"task_coordinator.{codename}"))

    def require(self, request: HttpRequest, *codenames: str) -> None:
        """The user must be allowed to see these pages, and have the permissions besides."""
        if not self.has_view_permission(request) or not all(
            self.may(request, codename) for codename in codenames
        ):
            raise PermissionDenied

    def route(self, pattern: str, view: Callable[..., HttpResponseBase], name: str) -> URLPattern:
        name = f"task_coordinator_{self.opts.model_name}_{name}"
        return path(pattern, self.admin_site.admin_view(view), name=name)

    def url(self, name: str, *args: object, **query: Any) -> str:
        """Of a page such as "job_change". Empty if the site has not registered that model."""
        try:
            address = reverse(
                f"admin:task_coordinator_{name}", args=args, current_app=self.admin_site.name
            )
        except NoReverseMatch:
            return ""
        query = {key: value for key, value in query.items() if value not in (None, "")}
        return f"{address}?{urlencode(query)}" if query else address

    def summary(self, job: Any) -> dict[str, SafeString]:
        """One line about a job from `job_list.rows`. Only the admin of jobs can write one."""
        raise NotImplementedError

    def summaries(self, request: HttpRequest, jobs: Selection, count: int) -> list[Any]:
        """A line for each of the first jobs, if the user may see jobs on this site."""
        site = self.admin_site
        job_admin: Any = site.is_registered(Job) and site.get_model_admin(Job)
        if not (hasattr(job_admin, "summary") and job_admin.has_view_permission(request)):
            return []
        with database(jobs.using).following_indexes():
            rows = job_list.rows(jobs.using, jobs.first(count), database(jobs.using).now())
        return [job_admin.summary(job) for job in rows]

    def page(self, request: HttpRequest, template: str, **context: Any) -> TemplateResponse:
        request.current_app = self.admin_site.name
        shared = {**self.admin_site.each_context(request), "opts": self.opts, "media": self.media}
        if request.path == self.url(f"{self.opts.model_name}_changelist"):
            shared |= {"stock_page": "admin/change_list.html", "cl": self, "actions_on_top": True}
        else:
            shared |= {"stock_page": "admin/change_form.html", "original": context["title"]}
            shared["has_view_permission"] = self.has_view_permission(request)
        return TemplateResponse(request, f"admin/task_coordinator/{template}", shared | context)

    def log(
        self,
        request: HttpRequest,
        pk: object,
        name: object,
        message: str | Promise,
        flag: int = CHANGE,
    ) -> None:
        """Django's own `log_change` needs an object, which many jobs at once are not."""
        LogEntry.objects.create(
            user_id=request.user.pk,  # type: ignore[misc]
            content_type=get_content_type_for_model(self.model),
            object_id=None if pk is None else str(pk),
            object_repr=str(name)[:200],
            action_flag=flag,
            change_message=str(message),
        )
