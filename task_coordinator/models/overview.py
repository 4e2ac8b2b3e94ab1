"""What the overview adds to the stored state."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from task_coordinator.models.cluster import Pause
from task_coordinator.models.fields import InstantField


class Tally(models.Model):
    """How many jobs of a method ended with a status, in the `span` seconds from `start`."""

    #: Zero for the running total, which is never pruned.
    span = models.IntegerField()
    start = InstantField()
    method = models.CharField(max_length=255)
    status = models.CharField(max_length=9)
    jobs = models.BigIntegerField()
    #: Every job that ended before the latest of these has been counted.
    counted_until = InstantField()

    class Meta:
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(fields=["span", "start", "method", "status"], name="tc_tally")
        ]

    def __str__(self) -> str:
        return f"{self.jobs} jobs of {self.method} {self.status}"


class Overview(Pause):
    """Gives the overview its place in the admin's index, and pauses theirs in its log."""

    class Meta:
        proxy = True
        verbose_name = _("method")
        verbose_name_plural = _("overview")
        default_permissions = ()
        permissions = [("pause_method", "Can pause and resume method")]
