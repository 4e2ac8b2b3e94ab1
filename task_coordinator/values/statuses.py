"""The states of a job, of its place in a serial key's line, and of a dependency."""

from collections.abc import Iterable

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


WAITING: tuple[str, ...] = (Status.SCHEDULED, Status.BLOCKED, Status.READY)
UNFINISHED: tuple[str, ...] = (*WAITING, Status.RUNNING)
FAILURES: tuple[str, ...] = (Status.FAILED, Status.TIMED_OUT)
UNSUCCESSFUL: tuple[str, ...] = (*FAILURES, Status.CANCELLED)
FINAL: tuple[str, ...] = (Status.SUCCEEDED, *UNSUCCESSFUL)


def sql_list(statuses: Iterable[str]) -> str:
    return "(" + ", ".join(f"'{Status(status)}'" for status in statuses) + ")"


def sql_is(status: str) -> str:
    """It also repeats the condition of the partial index that holds the status."""
    condition = f"status = '{Status(status)}'"
    is_ready = status == Status.READY
    return condition if is_ready else f"{condition} AND NOT (status = '{Status.READY}')"


class Turn(TextChoices):
    ASKING = "asking", _("Just joined the line")
    WAITING = "waiting", _("In line")
    HELD = "held", _("Has the turn")


class Need(TextChoices):
    CHECK = "check", _("To be checked")
    WAITING = "waiting", _("Waiting")
    MET = "met", _("Met")
    DROPPED = "dropped", _("Unmet, and its job was cancelled")
