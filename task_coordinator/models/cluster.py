"""The rows through which processors agree with each other."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from task_coordinator.models.fields import InstantField


class Lease(models.Model):
    """A processor's sign of life. Once it has expired, others recover that processor's jobs."""

    id = models.BigIntegerField(primary_key=True)
    host = models.CharField(_("host"), max_length=255)
    pid = models.IntegerField(_("process id"))
    #: In seconds after the host's boot. It tells the process from a later one with its id.
    process_started = models.FloatField()
    methods = models.JSONField(_("methods"), default=list)
    schedules = models.JSONField(_("schedules"), default=list)
    slots = models.IntegerField(_("slots"))
    #: What the database keeps refusing it, in sentences.
    faults = models.JSONField(default=list, db_default=models.Value([], models.JSONField()))
    started_at = InstantField(_("started"))
    heartbeat_at = InstantField(_("last heartbeat"))
    expires_at = InstantField(_("expires"))

    class Meta:
        verbose_name = _("processor")
        verbose_name_plural = _("processors")
        default_permissions = ["view"]

    def __str__(self) -> str:
        return f"{self.host}, process {self.pid}"


class Pause(models.Model):
    """While this row exists, no job of the method is claimed."""

    method = models.CharField(max_length=255, primary_key=True)
    created_at = InstantField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.method


class Limit(models.Model):
    """The row that a claim of a limited method locks."""

    method = models.CharField(max_length=255, primary_key=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.method


class RateUse(models.Model):
    """`size` claims of a rate-limited method. `last` is the running number of the last of them."""

    method = models.CharField(max_length=255)
    claimed_at = InstantField()
    size = models.IntegerField()
    last = models.BigIntegerField()

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["method", "claimed_at", "last"], name="tc_rate_use")]

    def __str__(self) -> str:
        return f"{self.size} claims of {self.method}"


class Overrun(models.Model):
    """A job, schedule, serial key or limit where a run that nobody could stop may go on."""

    place = models.CharField(max_length=300, primary_key=True)
    created_at = InstantField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.place
