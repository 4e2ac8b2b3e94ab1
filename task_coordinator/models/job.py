from __future__ import annotations

import math
import time
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, Self

from django.db import connections, models
from django.db.models import F, Q
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from task_coordinator.config import options
from task_coordinator.db import compat
from task_coordinator.exceptions import InvalidTransition, InvalidValue
from task_coordinator.models import expressions, operations
from task_coordinator.models.attempt_context import AttemptContext
from task_coordinator.models.fields import DurationField, InstantField, PayloadField
from task_coordinator.models.operations import Targets
from task_coordinator.models.routing import Routed, alters_data, as_deleted
from task_coordinator.values import instants, payloads
from task_coordinator.values.durations import Duration, parse_duration
from task_coordinator.values.statuses import FINAL, WAITING, Status, Turn

_TO_REVIEW = Q(turn=Turn.ASKING.value) | Q(finished_at__isnull=False) & (
    Q(turn=Turn.HELD.value) | Q(awaited=True)
)


class JobQuerySet(models.QuerySet["Job"]):
    """Each method passes over the jobs whose status forbids it, and counts those it changed."""

    @alters_data
    def cancel(self) -> int:
        return operations.jobs.cancel(Targets.of(self))

    @alters_data
    def retry(self) -> int:
        return operations.jobs.retry(Targets.of(self))

    @alters_data
    def reschedule(self, run_at: datetime | None = None) -> int:
        instant = _parse_run_at(run_at)
        return operations.jobs.reschedule(Targets.of(self), instant)

    @alters_data
    def delete(self) -> tuple[int, dict[str, int]]:
        self._result_cache = None
        return as_deleted(Job, operations.jobs.delete(Targets.of(self)))

    def bulk_create(self, objs: Any, *args: Any, **kwargs: Any) -> Any:
        jobs = list(objs)
        operations.jobs.set_first_status(compat.write_alias(self), jobs)
        return super().bulk_create(jobs, *args, **kwargs)


class _OldestFirst(JobQuerySet):
    """Drops its order where Django would group by it, as Django does for Meta.ordering."""

    ORDER = F("id").asc()

    def annotate(self, *args: Any, **kwargs: Any) -> Self:
        return super().annotate(*args, **kwargs)._unordered_if_grouped()

    def distinct(self, *field_names: Any) -> Self:
        return super().distinct(*field_names)._unordered_if_grouped()

    def values(self, *args: Any, **kwargs: Any) -> Any:
        return super().values(*args, **kwargs)._unordered_if_grouped()  # type: ignore[attr-defined]

    def values_list(self, *args: Any, **kwargs: Any) -> Any:
        return super().values_list(*args, **kwargs)._unordered_if_grouped()  # type: ignore[attr-defined]

    def _unordered_if_grouped(self) -> Self:
        query = self.query
        merges_rows = (query.group_by or query.distinct) and compat.selects_fields(self)
        is_grouped = (merges_rows or query.distinct_fields) and not query.is_sliced
        return self.order_by() if is_grouped and query.order_by == (self.ORDER,) else self


class Job(Routed):
    id = models.BigAutoField(primary_key=True)
    method = models.CharField(_("method"), max_length=255)
    params = PayloadField(_("params"), default=dict, blank=True)
    status = models.CharField(_("status"), max_length=9, choices=Status, default=Status.READY.value)
    priority = models.SmallIntegerField(_("priority"), default=0)
    run_at = InstantField(_("due"), default=timezone.now)
    created_at = InstantField(_("created"), default=timezone.now)
    started_at = InstantField(_("started"), null=True, blank=True)
    finished_at = InstantField(_("finished"), null=True, blank=True)
    attempt = models.IntegerField(_("attempt"), default=0, db_default=0)
    result = PayloadField(_("result"), null=True, blank=True)
    error = models.TextField(_("error"), blank=True, default="", db_default="")
    progress = PayloadField(_("progress"), null=True, blank=True)

    # NULL leaves these to the handler. A timeout of zero stands for no limit.
    timeout = DurationField(_("timeout"), null=True, blank=True)
    retries = models.IntegerField(_("retries"), null=True, blank=True)
    expires_at = InstantField(_("expires"), null=True, blank=True)

    idempotency_key = models.CharField(_("idempotency key"), max_length=255, null=True, blank=True)
    dedupe_key = models.CharField(_("dedupe key"), max_length=255, null=True, blank=True)
    #: NULL keeps a job out of the unique index: its twin was held by another transaction.
    dedupe_unique = models.BooleanField(null=True, default=True, db_default=True, editable=False)
    serial_key = models.CharField(_("serial key"), max_length=255, null=True, blank=True)
    turn = models.CharField(_("turn"), max_length=7, choices=Turn, null=True, blank=True)
    awaited = models.BooleanField(default=False, db_default=False)
    cancel_requested = models.BooleanField(default=False, db_default=False)

    claim = models.BigIntegerField(null=True, blank=True)
    processor = models.BigIntegerField(null=True, blank=True)
    worker = models.IntegerField(null=True, blank=True)

    # The store keeps these references whole. A constraint would cost every job a trigger.
    original = models.ForeignKey(
        "self",
        models.DO_NOTHING,
        related_name="follow_ups",
        verbose_name=_("original"),
        null=True,
        blank=True,
        db_constraint=False,
        db_index=False,
    )
    interval_lock = models.ForeignKey(
        "IntervalLock",
        models.DO_NOTHING,
        related_name="runs",
        verbose_name=_("schedule"),
        null=True,
        blank=True,
        db_constraint=False,
        db_index=False,
    )
    tick = InstantField(_("tick"), null=True, blank=True)

    objects = JobQuerySet.as_manager()

    #: On the instance that a handler is given: its worker, and the token of its claim.
    _context: tuple[AttemptContext, int] | None = None
    #: On the instance that a signal is sent with: what its last attempt raised.
    _exception: BaseException | None = None

    class Meta:
        verbose_name = _("job")
        verbose_name_plural = _("jobs")
        permissions = [
            ("cancel_job", "Can cancel job"),
            ("retry_job", "Can retry job"),
            ("run_job", "Can run job now"),
        ]
        # All are partial, so a plain job is in only one of them at a time.
        indexes = [
            models.Index(
                *(F("method"), expressions.rank(), F("run_at"), F("id")),
                name="tc_job_ready",
                condition=Q(status=Status.READY),
            ),
            models.Index(
                fields=["status", "method", "finished_at"],
                name="tc_job_status",
                condition=~Q(status=Status.READY),
            ),
            models.Index(
                fields=["run_at"], name="tc_job_due", condition=Q(status=Status.SCHEDULED)
            ),
            models.Index(
                fields=["expires_at"],
                name="tc_job_expiry",
                condition=Q(expires_at__isnull=False, status__in=WAITING),
            ),
            models.Index(
                fields=["serial_key", "finished_at", "run_at", "id"],
                name="tc_job_line",
                condition=Q(serial_key__isnull=False),
            ),
            models.Index(
                fields=["id"],
                name="tc_job_review",
                condition=_TO_REVIEW,
            ),
            models.Index(
                *(F("status"), F("method"), expressions.rank(), F("run_at"), F("id")),
                name="tc_job_promotion",
                condition=_TO_REVIEW | Q(status=Status.SCHEDULED),
            ),
            models.Index(
                fields=["original"], name="tc_job_original", condition=Q(original__isnull=False)
            ),
        ]
        constraints = [
            models.UniqueConstraint(
                *(F("idempotency_key"), F("method"), expressions.task_path()),
                name="tc_job_idempotency",
                condition=Q(idempotency_key__isnull=False),
            ),
            models.UniqueConstraint(
                *(F("dedupe_key"), F("method"), expressions.task_path(), F("dedupe_unique")),
                name="tc_job_dedupe",
                condition=Q(dedupe_key__isnull=False),
            ),
            models.UniqueConstraint(
                fields=["serial_key"], name="tc_job_one_turn", condition=Q(turn=Turn.HELD.value)
            ),
            models.UniqueConstraint(
                fields=["interval_lock", "tick"],
                name="tc_job_one_per_tick",
                condition=Q(interval_lock__isnull=False),
            ),
            models.UniqueConstraint(
                fields=["interval_lock"],
                name="tc_job_one_unfinished_run",
                condition=Q(interval_lock__isnull=False, finished_at=None),
            ),
        ]

    def __str__(self) -> str:
        return f"{self.method} #{self.pk}"

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: state[name] for name in state if name not in ("_context", "_exception")}

    def save(self, *, update_fields: Any = None, **kwargs: Any) -> None:
        # A stale copy would put back its old status, and the job would run twice.
        if self._context or not (self._state.adding or update_fields is not None):
            raise InvalidTransition(
                f"Job {self.pk} cannot be saved, as a processor may have changed it. Use cancel(),"
                " retry() or reschedule(); in a handler, return a result or raise Snooze."
            )
        if self._state.adding:
            operations.jobs.set_first_status(kwargs.get("using") or self.database, [self])
        super().save(update_fields=update_fields, **kwargs)

    @alters_data
    def delete(self, using: Any = None, keep_parents: bool = False) -> Any:
        if not operations.jobs.delete(Targets(using or self.database, [self.pk])):
            raise self._refusal("deleted", "Cancel it first.")
        return as_deleted(Job, 1)

    @property
    def is_finished(self) -> bool:
        return self.status in FINAL

    @property
    def waits_for_other_jobs(self) -> bool:
        """A job is blocked for that reason, or else in its serial key's line."""
        return self.status == Status.BLOCKED and self.turn is None

    @property
    def dependencies(self) -> JobQuerySet:
        """The jobs that it was scheduled after, oldest first."""
        jobs = _OldestFirst(Job, using=self.database)
        return jobs.filter(dependant_links__job=self.pk).order_by(jobs.ORDER)

    @property
    def stopping(self) -> bool:
        """In a handler: whether its processor has been asked to stop."""
        return self._context is not None and self._context[0].is_stopping()

    @alters_data
    def set_progress(self, done: float, total: float | None, message: str = "") -> None:
        """In a sync or async handler. It returns at once, and the worker saves the latest."""
        if self._context is None:
            raise InvalidTransition("Only a running job's handler can set its progress.")
        for name, value in (("done", done), ("total", 0 if total is None else total)):
            if not isinstance(value, int | float) or not 0 <= value < 1e18:
                raise InvalidValue(f"{name} must be a number of zero or more, not {value!r}.")
        context, token = self._context
        text = payloads.storable(str(message), 500)
        self.progress = {"done": done, "total": total, "message": text}
        context.progress[self.pk, token] = self.progress
        context.on_progress()

    @alters_data
    def cancel(self) -> None:
        """Ends a waiting job at once. A running one ends when its handler has been stopped."""
        self._change(operations.jobs.cancel, "cancelled", "It has already ended.")

    @alters_data
    def retry(self) -> None:
        cure = "Only a failed, timed-out or cancelled job can be"
        if self.interval_lock_id:
            cure += ", and only while its schedule has no unfinished run"
        self._change(operations.jobs.retry, "retried", f"{cure}.")

    @alters_data
    def reschedule(self, run_at: datetime | None = None) -> None:
        """Makes a waiting job due at another time, or now."""
        move = partial(operations.jobs.reschedule, run_at=_parse_run_at(run_at))
        self._change(move, "rescheduled", "Only a waiting job can be.")

    @alters_data
    def wait(self, timeout: Duration | None = None) -> Self:
        """Blocks until the job has ended, and refreshes it. Raises TimeoutError if it has not."""
        limit = options.argument("timeout", options.optional(parse_duration), timeout)
        deadline = time.monotonic() + (math.inf if limit is None else limit.total_seconds())
        status = Job.objects.using(self.database).values_list("status", flat=True)
        pause = 0.002
        while status.get(pk=self.pk) not in FINAL and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(pause, left))
            pause = min(pause * 1.3, 0.25)
        self.refresh_from_db(self.database)
        if not self.is_finished:
            cure = " Is `manage.py runprocessor` running?" if self.status == Status.READY else ""
            if connections[self.database].in_atomic_block:
                cure = " If it was added in this open transaction, no processor can see it yet."
            raise TimeoutError(f"Job {self.pk} is still {self.status} after {timeout}.{cure}")
        return self

    def _change(self, action: Callable[[Targets], int], done: str, cure: str) -> None:
        if not action(Targets(self.database, [self.pk])):
            raise self._refusal(done, cure)
        self.refresh_from_db(self.database)

    def _refusal(self, done: str, cure: str) -> InvalidTransition:
        rows = Job.objects.using(self.database).filter(pk=self.pk)
        if status := rows.values_list("status", flat=True).first():
            return InvalidTransition(f"Job {self.pk} is {status}, and cannot be {done}. {cure}")
        return InvalidTransition(f"Job {self.pk} no longer exists, and cannot be {done}.")


def _parse_run_at(run_at: datetime | None) -> datetime | None:
    return options.argument("run_at", options.optional(instants.parse_instant), run_at)
