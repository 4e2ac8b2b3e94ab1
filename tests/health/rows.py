"""Rows that the tests of the admin, `jobstatus` and the metrics all need."""

from datetime import timedelta

from django.utils import timezone

from task_coordinator.models import Job
from task_coordinator.store.cluster import leases
from task_coordinator.store.stats import tallies
from tests.support.factories import JobFactory


def ago(**span):
    return timezone.now() - timedelta(**span)


def many(count, **fields):
    """Like jobs, built once: the factory takes a millisecond for each."""
    model = JobFactory.build(**fields)
    values = {field.attname: getattr(model, field.attname) for field in Job._meta.concrete_fields}
    return Job.objects.bulk_create([Job(**values) for _ in range(count)])


def ended(status, at, count=1, took=1, **fields):
    start = at - timedelta(seconds=took)
    return many(count, status=status, created_at=start, run_at=start, finished_at=at, **fields)


def processor(*methods, schedules=(), slots=2):
    """The id of a live lease, which this process holds."""
    profile = leases.Profile([*methods], [*schedules], slots)
    leases.renew("default", profile, timedelta(hours=1))
    return profile.id


def tally():
    """Brings the tallies up to date, and counts the slices that it took."""
    return sum(1 for _ in tallies.catch_up("default"))
