"""The model classes, looked up on first use, since the models import the store."""

from __future__ import annotations

from typing import TYPE_CHECKING

from django.apps import apps
from django.db.models import QuerySet
from django.db.models.base import ModelState

if TYPE_CHECKING:
    from task_coordinator.models import Attempt as Attempt
    from task_coordinator.models import Dependency as Dependency
    from task_coordinator.models import IntervalLock as IntervalLock
    from task_coordinator.models import Job as Job
    from task_coordinator.models import Lease as Lease
    from task_coordinator.models import Limit as Limit
    from task_coordinator.models import Overrun as Overrun
    from task_coordinator.models import Pause as Pause
    from task_coordinator.models import RateUse as RateUse
    from task_coordinator.models import Tally as Tally
else:

    def __getattr__(name: str) -> type:
        if not name[0].isupper():
            raise AttributeError(name)
        model = globals()[name] = apps.get_model("task_coordinator", name)
        return model


JOB = "task_coordinator_job"
#: The condition of the index on jobs that the promoter has to look at.
TO_REVIEW = "turn = 'asking' OR (finished_at IS NOT NULL AND (turn = 'held' OR awaited))"


class Pinned(ModelState):
    """The state of an instance that stays with its database, whatever the routers say."""

    adding = False

    def __del__(self) -> None:
        """Django 6.1 would make a cache here only to clear it, once for every job."""


def jobs(using: str) -> QuerySet[Job]:
    """A plain queryset, whose `delete` is Django's own."""
    return QuerySet(apps.get_model("task_coordinator", "Job"), using=using)


def jobs_with_status(using: str, *statuses: str) -> QuerySet[Job]:
    """Jobs in statuses other than ready, through the index on status, method and end."""
    # SQLite uses a partial index only if the query repeats its condition.
    return jobs(using).filter(status__in=statuses).exclude(status="ready")
