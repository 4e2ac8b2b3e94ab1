"""Rows that belong to a job, and are deleted with it."""

from django.db import models
from django.db.models import F, Q
from django.utils.translation import gettext_lazy as _

from task_coordinator.models import expressions
from task_coordinator.models.fields import InstantField
from task_coordinator.models.job import Job
from task_coordinator.values.statuses import Need, Status


class Attempt(models.Model):
    """An attempt that failed, timed out or was cancelled."""

    job = models.ForeignKey(Job, models.DO_NOTHING, related_name="history", db_constraint=False)
    number = models.IntegerField(_("attempt"))
    status = models.CharField(_("status"), max_length=9, choices=Status)
    error = models.TextField(_("error"), blank=True)
    #: The dotted path of the class of what the handler raised, if it raised.
    exception = models.CharField(max_length=500, blank=True, default="", db_default="")
    started_at = InstantField(_("started"))
    finished_at = InstantField(_("finished"))

    class Meta:
        ordering = ["id"]
        default_permissions = ()

    def __str__(self) -> str:
        return f"Attempt {self.number} of job {self.job_id}"


class Dependency(models.Model):
    """`job` waits for `parent`. It outlives a parent that is deleted."""

    job = models.ForeignKey(
        Job, models.DO_NOTHING, related_name="parent_links", db_constraint=False, db_index=False
    )
    parent = models.ForeignKey(
        Job, models.DO_NOTHING, related_name="dependant_links", db_constraint=False, db_index=False
    )
    #: The job's own, so that the promoter can order dependencies without a join.
    method = models.CharField(max_length=255, default="", db_default="")
    priority = models.SmallIntegerField(default=0, db_default=0)
    needs_success = models.BooleanField()
    state = models.CharField(max_length=7, choices=Need)

    class Meta:
        default_permissions = ()
        indexes = [
            models.Index(fields=["job", "state"], name="tc_dependency_job"),
            models.Index(fields=["parent", "state"], name="tc_dependency_parent"),
            models.Index(
                fields=["id"], name="tc_dependency_check", condition=Q(state=Need.CHECK.value)
            ),
            models.Index(
                *(F("method"), expressions.rank(), F("job"), F("id")),
                name="tc_dependency_check_order",
                condition=Q(state=Need.CHECK.value),
            ),
            models.Index(
                *(F("parent"), F("method"), expressions.rank(), F("job"), F("id")),
                name="tc_dependency_release_order",
                condition=Q(state=Need.WAITING.value),
            ),
        ]

    def __str__(self) -> str:
        return f"Job {self.job_id} after job {self.parent_id}"
