"""Retry, cancel, run now and delete: a confirmation first, and then the work, in batches."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django.contrib import messages
from django.contrib.admin.models import CHANGE, DELETION
from django.contrib.auth import get_permission_codename
from django.core.exceptions import BadRequest, PermissionDenied
from django.db import IntegrityError
from django.db.models import CASCADE
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.utils.http import url_has_allowed_host_and_scheme
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext, ngettext_lazy

from task_coordinator.admin import job_filters, job_list
from task_coordinator.admin.base import CoordinatorAdmin
from task_coordinator.db import batching, database
from task_coordinator.exceptions import InvalidValue
from task_coordinator.health.figures import Count
from task_coordinator.health.selection import Selection
from task_coordinator.models import Job
from task_coordinator.models.job import JobQuerySet
from task_coordinator.values.statuses import FINAL, UNFINISHED, UNSUCCESSFUL, WAITING, Status

#: After so many seconds a request answers, and the next one takes the work on.
SECONDS_PER_REQUEST = 5.0
#: Up to this many jobs get a line each in the admin's log. More get one line for each request.
LOGGED_SINGLY = 100
_IDS_A_REQUEST = 50_000
_PREVIEWED = 10


@dataclass(frozen=True)
class Action:
    name: str
    label: Any
    #: The statuses in which it can do something.
    statuses: tuple[str, ...]
    apply: Callable[[JobQuerySet], int]
    question: Any
    explanation: Any
    done: Any

    @property
    def permission(self) -> str:
        return f"{self.name}_job"


RETRY = Action(
    "retry",
    gettext_lazy("Retry"),
    UNSUCCESSFUL,
    JobQuerySet.retry,
    ngettext_lazy("Retry %(count)s job?", "Retry %(count)s jobs?", "number"),
    gettext_lazy("Each gets one more attempt, at once, with the same params."),
    ngettext_lazy("Retried %(count)s job.", "Retried %(count)s jobs.", "number"),
)
RUN = Action(
    "run",
    gettext_lazy("Run now"),
    (Status.SCHEDULED,),
    JobQuerySet.reschedule,
    ngettext_lazy("Run %(count)s job now?", "Run %(count)s jobs now?", "number"),
    gettext_lazy("Each becomes due now. Pauses, limits and serial keys still hold."),
    ngettext_lazy("Made %(count)s job due now.", "Made %(count)s jobs due now.", "number"),
)
CANCEL = Action(
    "cancel",
    gettext_lazy("Cancel"),
    UNFINISHED,
    JobQuerySet.cancel,
    ngettext_lazy("Cancel %(count)s job?", "Cancel %(count)s jobs?", "number"),
    gettext_lazy(
        "A running job is interrupted, and what it has done so far stays done. Jobs that need"
        " a cancelled one to succeed are cancelled too."
    ),
    ngettext_lazy("Cancelled %(count)s job.", "Cancelled %(count)s jobs.", "number"),
)
DELETE = Action(
    "delete",
    gettext_lazy("Delete"),
    (*WAITING, *FINAL),
    lambda jobs: jobs.delete()[0],
    ngettext_lazy("Delete %(count)s job?", "Delete %(count)s jobs?", "number"),
    gettext_lazy(
        "This cannot be undone. A deleted job frees its idempotency key, and jobs that still need"
        " it to succeed are cancelled."
    ),
    ngettext_lazy("Deleted %(count)s job.", "Deleted %(count)s jobs.", "number"),
)
ACTIONS = {action.name: action for action in (RETRY, RUN, CANCEL, DELETE)}


class ActionView:
    """One action on the jobs that `query` selects."""

    def __init__(
        self, admin: CoordinatorAdmin, request: HttpRequest, action: Action, query: QueryDict
    ):
        admin.require(request, action.permission)
        self.admin, self.request, self.action, self.query = admin, request, action, query
        self.jobs = Job.objects.using(admin.database)
        self.cascades = _cascades(request) if action is DELETE else []

    def respond(self, is_confirmed: bool, back: str = "") -> HttpResponse:
        try:
            self.selection = job_filters.parse(self.admin.database, self.query)
        except InvalidValue as error:
            self._tell(str(error), messages.ERROR)
            return HttpResponseRedirect(self.admin.url("job_changelist"))
        self.eligible = self.selection.among(self.action.statuses)
        self.back = back or self._way_back()
        return self._carry_out() if is_confirmed else self._ask()

    def _ask(self) -> HttpResponse:
        using, action = self.admin.database, self.action
        with database(using).following_indexes():
            count, matching = self.eligible.count(), self.selection.count()
            preview = job_list.rows(using, self.eligible.first(_PREVIEWED), database(using).now())
            timed_out = self.eligible.among((Status.TIMED_OUT,)).count()
            newest = self.jobs.order_by("-id").values_list("id", flat=True).first()
        if not count:
            self._tell(self._why_none(), messages.WARNING)
            return HttpResponseRedirect(self.back)
        return self._page(
            "confirm.html",
            title=action.question % {"count": count, "number": count.value},
            filters=job_filters.describe(self.selection).values() if not self.selection.ids else (),
            preview=[self.admin.summary(job) for job in preview],
            has_more=count.value > len(preview),
            count=count,
            passes_over=matching != count,
            timed_out=timed_out,
            cascades=self.cascades,
            # Jobs that are added from now on were not part of the question.
            state={"up_to": str(newest)},
        )

    def _carry_out(self) -> HttpResponse:
        deadline, state = time.monotonic() + SECONDS_PER_REQUEST, self.request.POST
        above, up_to = _number(state, "above", -(2**63)), _number(state, "up_to", 2**63 - 1)
        before = _number(state, "changed", 0)
        ids = self.eligible.walk(above, up_to, _IDS_A_REQUEST)
        singly = not before and len(ids) <= LOGGED_SINGLY
        changed = tried = 0
        try:
            # Of a schedule's runs only one can be retried, and it should be the latest.
            for batch in batching.split(ids[::-1], 1) if singly else batching.split(ids):
                changed += self._apply_to_one(batch[0]) if singly else self._apply(batch)
                tried += len(batch)
                if not singly and time.monotonic() > deadline:
                    break
        except IntegrityError as error:
            cause = _("Stopped, as other rows refer to a job: %s") % error.args[0]
            self._tell(cause, messages.ERROR)
            ids = ids[:tried] if tried < _IDS_A_REQUEST else []
        finally:
            if changed and not singly:
                self._log_many(changed)
        done = self._done(before + changed)
        if tried < len(ids) or len(ids) == _IDS_A_REQUEST:
            onward = {"above": ids[tried - 1], "up_to": up_to, "changed": before + changed}
            return self._page(
                "continue.html", title=done, state={k: str(v) for k, v in onward.items()}
            )
        if before + changed:
            self._tell(done, messages.SUCCESS)
        if left := tried - changed:
            message = ngettext(
                "%(count)s job was left as it is: it has moved on, or its schedule has an"
                " unfinished run.",
                "%(count)s jobs were left as they are: they have moved on, or their schedules have"
                " an unfinished run.",
                left,
            )
            self._tell(message % {"count": Count(left)}, messages.WARNING)
        elif not (before or changed or ids):
            self._tell(self._why_none(), messages.WARNING)
        is_gone = self.action is DELETE and self.back == self._page_of_the_job()
        return HttpResponseRedirect(self.admin.url("job_changelist") if is_gone else self.back)

    def _apply(self, ids: Any) -> int:
        # A job that has changed since it was found may no longer be one that was meant.
        return self.action.apply(self.eligible.still_matching(ids))

    def _apply_to_one(self, pk: int) -> int:
        job = self.jobs.only("method").filter(pk=pk).first()
        if changed := self._apply([pk]):
            flag = DELETION if self.action is DELETE else CHANGE
            self.admin.log(self.request, pk, job, self._done(1), flag)
        return changed

    def _log_many(self, count: int) -> None:
        filters = "; ".join(job_filters.describe(self.eligible).values())
        flag = DELETION if self.action is DELETE else CHANGE
        self.admin.log(self.request, None, self._done(count), filters, flag)

    def _done(self, count: int) -> str:
        return str(self.action.done % {"count": Count(count), "number": count})

    def _why_none(self) -> str:
        allowed = job_filters.describe(Selection("", self.action.statuses))["status"]
        words = {"action": self.action.label, "allowed": allowed}
        return (
            _("Nothing was changed. “%(action)s” applies to none of these jobs. (%(allowed)s.)")
            % words
        )

    def _way_back(self) -> str:
        given = self.request.POST.get("back", "")
        if given and url_has_allowed_host_and_scheme(given, allowed_hosts=None):
            return given
        return self._page_of_the_job() or self.admin.url("job_changelist", **self.query.dict())

    def _page_of_the_job(self) -> str:
        ids = self.selection.ids or ()
        return self.admin.url("job_change", *ids) if len(ids) == 1 else ""

    def _page(self, template: str, **context: Any) -> HttpResponse:
        target = self.admin.url("job_act", self.action.name, **self.query.dict())
        context |= {"action": self.action, "target": target, "back": self.back}
        return self.admin.page(self.request, f"job/{template}", **context)

    def _tell(self, message: str, level: int) -> None:
        self.admin.message_user(self.request, message, level)


def _cascades(request: HttpRequest) -> list[str]:
    """The site's models whose rows go with their job. The user must be allowed to delete them."""
    names = []
    for relation in Job._meta.get_fields(include_hidden=True):
        if getattr(relation, "on_delete", None) is CASCADE:
            opts = relation.related_model._meta  # type: ignore[union-attr]
            if not opts.auto_created:
                codename = get_permission_codename("delete", opts)
                if not request.user.has_perm(f"{opts.app_label}.{codename}"):
                    raise PermissionDenied
                names.append(str(opts.verbose_name_plural))
    return names


def _number(form: QueryDict, name: str, default: int) -> int:
    if name not in form:
        return default
    try:
        return int(str(form[name]))
    except ValueError:
        raise BadRequest(f"{name} is not a number.") from None
