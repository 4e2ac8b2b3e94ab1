"""Cancels jobs that are waiting: on request, at their expiry, or with a job that they need."""

from collections.abc import Collection

from task_coordinator import signals
from task_coordinator.store import querysets, transitions
from task_coordinator.store.announcements import announce
from task_coordinator.values.statuses import WAITING, sql_list

ON_REQUEST = "Cancelled on request."
EXPIRED = "Expired: it did not start in time."
#: The condition of the index on expiry.
CAN_EXPIRE = f"expires_at IS NOT NULL AND status IN {sql_list(WAITING)}"


def cancel(using: str, ids: Collection[int], reason: str) -> list[int]:
    """Cancels those of the locked jobs that are waiting, and returns their ids."""
    cancelled = [job.id for job in transitions.CANCEL.apply(using, ids, reason=reason)]
    if signals.job_finished.receivers:
        for job in querysets.jobs(using).filter(id__in=cancelled):
            announce(using, signals.job_finished, job.pin())
    return cancelled
