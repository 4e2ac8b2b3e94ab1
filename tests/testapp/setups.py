"""Routers, a view and handlers, for sites that are set up in other ways."""

from concurrent.futures import ThreadPoolExecutor

import psutil
from django.db import connection
from django.http import HttpResponse
from django.urls import path

from task_coordinator import schedule
from tests.support.ledger import record, recorded

from .handlers import wait_at_gate
from .models import Note


class JobsElsewhere:
    """Jobs are written to "other", and read from a replica that never catches up."""

    def db_for_write(self, model, **_):
        return "other" if model._meta.app_label == "task_coordinator" else None

    def db_for_read(self, model, **_):
        return "default" if model._meta.app_label == "task_coordinator" else None


def order(request):
    Note.objects.create()
    schedule("echo")
    if "fail" in request.GET:
        raise RuntimeError("Card declined")
    return HttpResponse()


urlpatterns = [path("order/", order)]


def read_relations(job):
    """Returns what a handler can reach from its job."""
    return {
        "original": job.original and job.original.status,
        "dependencies": [parent.status for parent in job.dependencies],
        "schedule": job.interval_lock and job.interval_lock.name,
    }


@recorded
def write_and_report(job):
    """Saves a Note and reports progress; then waits at `gate`, if named."""
    Note.objects.create(job_id=job.pk)
    job.set_progress(1, 2)
    record("reported", job)
    if "gate" in job.params:
        wait_at_gate(job)
    if connection.vendor != "postgresql":
        return None
    with connection.cursor() as cursor:
        cursor.execute("SHOW transaction_isolation")
        return cursor.fetchone()[0]


def query(job):
    """Sends a query. With `weigh`, it returns the size of its process and of its query log."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT %s", ["x" * 2000])
    if job.params.get("weigh"):
        return [psutil.Process().memory_info().rss, len(connection.queries_log)]
    return None


class NoCoordinatorHere:
    """Refuses by the model, as many routers do, and has no opinion without one."""

    def allow_migrate(self, db, app_label, model_name=None, **_):
        return False if app_label == "task_coordinator" and model_name else None


def write_on_a_thread(job):
    def write():
        Note.objects.create(job_id=job.pk)
        connection.close()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(write).result()


async def async_write(job):
    await Note.objects.acreate(job_id=job.pk)


def report_session(job):
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return cursor.fetchone()[0]
