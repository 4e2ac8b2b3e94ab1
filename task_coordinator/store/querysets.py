"""Querysets of jobs that follow the right index, whatever the statistics say."""

from collections.abc import Collection
from typing import TypeVar

from django.db.models import Model, QuerySet, Value
from django.db.models.functions import Concat

from task_coordinator.models import Job
from task_coordinator.values.statuses import Status

M = TypeVar("M", bound=Model)


def jobs(using: str) -> QuerySet[Job]:
    """A plain queryset, whose `delete` is Django's own."""
    return QuerySet(Job, using=using)


def jobs_by_status(using: str, status: str) -> QuerySet[Job]:
    """For a status other than ready, through the index on status, method and end."""
    return jobs(using).filter(status=status).exclude(status=Status.READY)


def jobs_by_id(using: str, ids: Collection[int], statuses: Collection[str]) -> QuerySet[Job]:
    """Those that have one of the statuses, through the primary key."""
    unindexed = jobs(using).alias(unindexed=Concat("status", Value("")))
    return unindexed.filter(id__in=ids, unindexed__in=statuses)


def lock_skipping(rows: QuerySet[M]) -> QuerySet[M]:
    """Locks the rows, and passes over those that another transaction holds."""
    return rows.select_for_update(skip_locked=True, no_key=True)
