"""The states of a job, of its place in a serial key's line, and of a dependency."""

from django.db.models import TextChoices
from django.utils.translation import gettext_lazy as _


class Status(TextChoices):
    SCHEDULED = "scheduled", _("Scheduled")
    BLOCKED = "blocked", _("Blocked")
    READY = "ready", _("Ready")
    RUNNING = "running", _("Running")
    SUCCEEDED = "succeeded", _("Succeeded")
    FAILED = "failed", _("Failed")
    TIMED_OUT = "timed-out", _("Timed out")
    CANCELLED = "cancelled", _("Cancelled")


WAITING = ("scheduled", "blocked", "ready")
UNFINISHED = (*WAITING, "running")
FAILURES = ("failed", "timed-out")
UNSUCCESSFUL = (*FAILURES, "cancelled")
FINAL = ("succeeded", *UNSUCCESSFUL)


class Turn(TextChoices):
    ASKING = "asking", _("Just joined the line")
    WAITING = "waiting", _("In line")
    HELD = "held", _("Has the turn")


class Need(TextChoices):
    CHECK = "check", _("To be checked")
    WAITING = "waiting", _("Waiting")
    MET = "met", _("Met")
    DROPPED = "dropped", _("Unmet, and its job was cancelled")
