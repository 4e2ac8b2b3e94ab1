"""Rows in any state. To test how rows come about, use `schedule()` and `every()` instead."""

from datetime import timedelta

import factory
from django.utils import timezone

from task_coordinator.models import IntervalLock, Job
from task_coordinator.values.statuses import FINAL

STARTED = {"running", "succeeded", "failed", "timed-out"}


class JobFactory(factory.django.DjangoModelFactory):
    """A due job. Its times and `attempt` follow from `status`."""

    class Meta:
        model = Job

    method = "echo"
    params = factory.LazyFunction(dict)
    status = "ready"
    # In the past, so that it is due by the database's clock inside a transaction too.
    run_at = factory.LazyAttribute(
        lambda job: timezone.now() + timedelta(seconds=3600 if job.status == "scheduled" else -5)
    )
    attempt = factory.LazyAttribute(lambda job: int(job.status in STARTED))
    started_at = factory.LazyAttribute(lambda job: job.run_at if job.status in STARTED else None)
    finished_at = factory.LazyAttribute(lambda job: timezone.now() if job.status in FINAL else None)


class IntervalLockFactory(factory.django.DjangoModelFactory):
    """A schedule as `every()` stores it."""

    class Meta:
        model = IntervalLock

    name = factory.Sequence("schedule-{}".format)
    method = "echo"
    params = factory.LazyFunction(dict)
    interval = timedelta(minutes=1)
    next_run_at = factory.LazyAttribute(
        lambda lock: timezone.now() + (lock.interval or timedelta(minutes=1))
    )
