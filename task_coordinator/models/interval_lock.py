from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from django.core.exceptions import ValidationError
from django.db import models
from django.db.models import Q
from django.utils.timezone import now
from django.utils.translation import gettext_lazy as _

from task_coordinator.config import definitions, options
from task_coordinator.db import database
from task_coordinator.exceptions import InvalidTransition, InvalidValue
from task_coordinator.models import operations
from task_coordinator.models.fields import DurationField, InstantField, PayloadField
from task_coordinator.models.job import Job
from task_coordinator.models.operations import Targets
from task_coordinator.models.routing import Routed, alters_data, as_deleted
from task_coordinator.values import instants
from task_coordinator.values.durations import NO_LIMIT
from task_coordinator.values.recurrence import Rule
from task_coordinator.values.spelling import quote

#: The fields that processors and the row's methods write, unseen by an instance.
_STANDING = (
    *("declared_by", "next_run_at", "paused", "skips_left", "skipped"),
    *("last_backoff", "backed_off_at", "runs_kept"),
)


class IntervalLockQuerySet(models.QuerySet["IntervalLock"]):
    @alters_data
    def delete(self) -> tuple[int, dict[str, int]]:
        return as_deleted(IntervalLock, operations.schedules.delete(Targets.of(self)))


class IntervalLock(Routed):
    """A schedule. Whoever locks its row advances it, so a tick makes at most one job."""

    name = models.CharField(_("name"), max_length=options.MAX_NAME_LENGTH, unique=True)
    method = models.CharField(_("method"), max_length=options.MAX_NAME_LENGTH, blank=True)
    params = PayloadField(_("params"), default=dict, blank=True)
    interval = DurationField(_("interval"), null=True, blank=True)
    offset = DurationField(_("offset"), null=True, blank=True)
    cron = models.CharField(_("cron"), max_length=500, blank=True)
    timezone = models.CharField(_("time zone"), max_length=100, blank=True)
    catch_up = models.CharField(
        _("catch up"),
        max_length=6,
        choices={policy: policy for policy in definitions.CATCH_UPS},
        default="latest",
    )
    # NULL leaves these to the handler. A timeout of zero stands for no limit.
    timeout = DurationField(_("timeout"), null=True, blank=True)
    priority = models.SmallIntegerField(_("priority"), null=True, blank=True)

    #: The processor that stored it from JOB_SCHEDULES. NULL if it was made at run time.
    declared_by = models.BigIntegerField(null=True, blank=True, editable=False)
    next_run_at = InstantField(_("next tick"), default=now, editable=False)
    paused = models.BooleanField(_("paused"), default=False, editable=False)
    skips_left = models.IntegerField(_("ticks to skip"), default=0, editable=False)
    skipped = models.BigIntegerField(_("skipped ticks"), default=0, editable=False)
    last_backoff = models.IntegerField(default=0, editable=False)
    backed_off_at = InstantField(null=True, blank=True, editable=False)
    #: At least as many as it has. It tells pruning which schedules to look at.
    runs_kept = models.IntegerField(default=0, editable=False)

    objects = IntervalLockQuerySet.as_manager()

    class Meta:
        verbose_name = _("schedule")
        verbose_name_plural = _("schedules")
        permissions = [
            ("pause_intervallock", "Can pause and resume schedule"),
            ("run_intervallock", "Can run schedule now"),
        ]
        indexes = [
            models.Index(fields=["next_run_at"], name="tc_schedule_due", condition=Q(paused=False))
        ]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._default_tick = None if args or "next_run_at" in kwargs else self.next_run_at
        self._as_read: dict[str, Any] = {}
        self._note_as_read()

    def __str__(self) -> str:
        return self.name

    def save(self, **kwargs: Any) -> None:
        """A new or changed schedule starts at its next tick.

        A stale copy puts back no old tick, pause or skip: only those set on it are written.
        """
        self.method = self.method or self.name
        using, fields = kwargs.get("using") or self.database, kwargs.get("update_fields")
        with database(using).transaction(savepoint=True):
            if self._state.adding:
                starts = self.next_run_at is self._default_tick
            else:
                untouched = [n for n, read in self._as_read.items() if vars(self).get(n) == read]
                redefines = fields is None or not definitions.PARSERS.keys().isdisjoint(fields)
                starts = redefines and operations.schedules.merge(using, self, untouched)
                if starts and fields is not None:  # As from update_or_create().
                    fields = kwargs["update_fields"] = {*fields, "next_run_at"}
            if starts:
                # Like any model it may be saved without validation. Processors report such a row.
                with suppress(InvalidValue):
                    self.next_run_at = instants.for_users(
                        self.rule.next_after(database(using).now())
                    )
            super().save(**kwargs)
        self._note_as_read(fields)

    def refresh_from_db(self, using: Any = None, fields: Any = None, *args: Any, **kw: Any) -> None:
        super().refresh_from_db(using, fields, *args, **kw)
        self._note_as_read(fields)

    @alters_data
    def delete(self, using: Any = None, keep_parents: bool = False) -> Any:
        count = operations.schedules.delete(Targets(using or self.database, [self.pk]))
        return as_deleted(IntervalLock, count)

    def clean_fields(self, exclude: Collection[str] | None = None) -> None:
        # clean() judges these, with messages that name the schedule.
        super().clean_fields({*(exclude or ()), *definitions.PARSERS})

    def clean(self) -> None:
        values = {name: getattr(self, name) for name in definitions.PARSERS}
        written = {name: value for name, value in values.items() if value not in (None, "")}
        if self.timeout == NO_LIMIT:
            written["timeout"] = None
        vars(self).update(asdict(definitions.validate(self.name, written)))
        if self.declared_by is None and self.name in definitions.entries():
            raise ValidationError({"name": definitions.belongs_to_settings(self.name)})

    @property
    def rule(self) -> Rule:
        """Raises InvalidValue for a row that was stored without validation."""
        return definitions.rule_of(self.interval, self.offset, self.cron, self.timezone)

    @alters_data
    def pause(self) -> None:
        self._edit(operations.schedules.pause)

    @alters_data
    def resume(self) -> None:
        """It starts again at its next tick."""
        self._edit(operations.schedules.resume)

    @alters_data
    def run_now(self) -> Job:
        """Adds a run besides the ticks. Refused while a run is unfinished."""
        job: Job = operations.schedules.run_now(self.database, self.pk)
        return job

    @alters_data
    def skip(self, n: int = 1) -> None:
        """Skips the next `n` ticks, in place of any earlier skips."""
        count = options.argument("n", options.integer(0, 1_000_000_000), n)
        self._edit(partial(operations.schedules.skip, ticks=count))

    @alters_data
    def backoff(self, factor: float = 2) -> None:
        """Skips one tick, then `factor` times as many as last time, until a run succeeds."""
        if not isinstance(factor, int | float) or not 1 <= factor <= 1000:
            raise InvalidValue(f"factor: {quote(factor)} is not a number from 1 to 1,000.")
        self._edit(partial(operations.schedules.backoff, factor=factor))

    def _note_as_read(self, fields: Collection[str] | None = None) -> None:
        values = vars(self)
        names = values.keys() & _STANDING & {*(_STANDING if fields is None else fields)}
        self._as_read = self._as_read | {name: values[name] for name in names}

    def _edit(self, change: Callable[[str, int], bool]) -> None:
        if not change(self.database, self.pk):
            raise InvalidTransition(f"The schedule {quote(self.name)} has been deleted.")
        self.refresh_from_db(self.database)
