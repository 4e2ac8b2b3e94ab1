"""The list of jobs: Django's change list, with every query replaced by a bounded one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from django.contrib.admin.views.main import ChangeList
from django.core.paginator import Paginator
from django.db.models import Func, IntegerField, QuerySet
from django.db.models.fields.json import KT
from django.http import HttpRequest
from django.utils.translation import gettext as _

from task_coordinator.admin import display, job_filters
from task_coordinator.config.queues import PREFIX
from task_coordinator.db import database
from task_coordinator.exceptions import InvalidValue
from task_coordinator.health.figures import Count
from task_coordinator.health.selection import STATUSES, Selection
from task_coordinator.models import Job
from task_coordinator.values.statuses import FAILURES, Status

#: Pages reach this far. Beyond it a filter is quicker, for the reader and for the database.
REACH = 1000
_SMALL_PARAMS = 8000
_SHOWN = ("method", "status", "priority", "attempt", "progress", "cancel_requested")
_TIMES = ("run_at", "started_at", "finished_at")


def rows(using: str, ids: Sequence[int], now: datetime) -> list[Job]:
    """The jobs in that order, with `task`, `gist` and `now`, and with no large column loaded."""
    jobs = Job.objects.using(using)
    found = jobs.only(*_SHOWN, *_TIMES).in_bulk(ids)
    size = Func("params", function=database(using).size_function, output_field=IntegerField())
    tasks = jobs.filter(id__in=[pk for pk in found if found[pk].method.startswith(PREFIX)])
    tasks = tasks.alias(size=size).filter(size__lt=_SMALL_PARAMS)
    names = dict(tasks.values_list("id", KT("params__task")))
    troubled = [pk for pk, job in found.items() if job.status in FAILURES]
    errors = dict(jobs.filter(id__in=troubled).values_list("id", "error"))
    for pk, job in found.items():
        vars(job).update(task=names.get(pk), gist=display.gist(errors.get(pk, ""))[:200], now=now)
    return [found[pk] for pk in ids if pk in found]


class JobList(ChangeList):
    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> QuerySet[Job]:
        """Empty, so that no stock action can run through the table. Ours read the filter."""
        return self.root_queryset.none()

    def get_results(self, request: HttpRequest) -> None:
        using = self.root_queryset.db
        self.mistake = ""
        try:
            selection = job_filters.parse(using, request.GET)
        except InvalidValue as error:
            self.mistake, selection = str(error), Selection(using, ids=())
        with database(using).following_indexes():
            self.filter_specs = job_filters.sidebar(using)  # type: ignore[assignment]
            self.count, self.tabs = self._count(selection)
            self.paginator = Paginator(range(min(self.count.value, REACH)), self.list_per_page)
            page = self.paginator.get_page(self.page_num)
            ids = selection.first(page.end_index())[page.start_index() - 1 :] if self.count else []
            self.result_list = rows(using, ids, database(using).now())
        described = {} if self.mistake else job_filters.describe(selection)
        self.chips = [
            (words, self.get_query_string({name: None}))
            for name, words in described.items()
            if name != "status" or len(selection.statuses) > 1
        ]
        self.has_filters, self.has_active_filters = True, bool(described or self.mistake)
        self.clear_all_filters_qs = self.get_query_string(dict.fromkeys(job_filters.FILTERS))
        self.page_num, self.multi_page = page.number, page.has_other_pages()
        self.reach = Count(REACH) if self.count.value > REACH else None
        self.result_count = self.full_result_count = self.count.value
        self.can_show_all = self.show_all = self.show_full_result_count = False
        self.show_admin_actions = bool(ids)

    def _count(self, selection: Selection) -> tuple[Count, list[dict[str, Any]]]:
        """The number of jobs that match, and a tab for each status."""
        counts = {} if selection.is_narrow else replace(selection, statuses=STATUSES).counts
        tabs = [
            {
                "status": status,
                "label": Status(status).label if status else _("All"),
                "count": counts.get(status, Count()) if counts and status else None,
                "url": self.get_query_string({"status": status or None}),
                "is_current": status
                in ([""] if selection.statuses == STATUSES else selection.statuses),
            }
            for status in ("", *STATUSES)
        ]
        if selection.is_narrow:
            return selection.count(), tabs
        return Count.sum(counts.get(status, Count()) for status in selection.statuses), tabs
