"""A site that follows the manual of format 1. It runs on that release's code and on today's."""

import itertools
import time
from datetime import timedelta

import django
from django.db import transaction
from django.utils import timezone

from task_coordinator import Scheduler, every, schedule, schedule_many
from task_coordinator.models import IntervalLock, Job
from task_coordinator.testing import run_jobs, time_out
from tests.support.ledger import is_gate_open, record

if django.VERSION >= (6, 0):
    from django.tasks import task
else:
    from django_tasks import task

QUEUE = "tasks.default"


@task
def add(a, b):
    return a + b


@task
def negate(a):
    return -a


@task
def divide(a, b):
    return a / b


def named(name):
    return Job.objects.get(params__name=name, original=None)


def add_named(method, name, **keywords):
    return schedule(method, {"name": name, "text": "naïve '%s'", "big": 6.022e23}, **keywords)


def add_keyed_task(function, *args, **key):
    return schedule(QUEUE, {"task": function.module_path, "args": args}, **key)


def fill():
    """Leaves a job in every status, and every kind of key, task and schedule."""
    add_named("echo", "succeeded", idempotency_key="done")
    failed = add_named("fail", "failed")
    add_named("flaky", "backing off", serial_key="retrying")
    add_named("echo", "behind a retry", serial_key="retrying")
    add_named("rated", "rated")
    add_named("echo", "cancelled").cancel()
    time_out(add_named("echo", "timed-out"))
    add_named("echo", "after a failure", after=failed)
    add.enqueue(1, 2), divide.enqueue(1, 0)
    run_jobs(raise_errors=False)

    for method in ("echo", QUEUE):
        Scheduler().pause(method)
    ready = add_named("echo", "ready", priority=5, timeout="1h", expires="1d")
    add_named("echo", "after", after=ready)
    add_named("echo", "after its end", after_finished=ready)
    add_named("echo", "scheduled", delay="1h", dedupe_key="later")
    add_named("echo", "first in line", serial_key="line")
    add_named("echo", "second in line", serial_key="line")
    add_keyed_task(add, 3, 4, idempotency_key="sum")
    add_keyed_task(add, 0, 0, dedupe_key="sum")
    add.using(run_after=timezone.now() + timedelta(hours=1), priority=3).enqueue(5, 6)
    every("hourly", "echo", {"name": "run"}, interval="1d", offset="10min").run_now()
    every("nightly", QUEUE, {"task": add.module_path, "args": [7, 8]}, cron="0 3 * * *").pause()
    run_jobs(raise_errors=False)
    add_named("hold", "running")


def keep_scheduling():
    """Adds jobs of every kind until the gate "enough" opens."""
    for n in itertools.count():
        with transaction.atomic():
            first = schedule("traffic", idempotency_key=n, serial_key=n % 3)
            assert schedule("traffic", idempotency_key=n) == first
            schedule_many("traffic", [{}] * 2, after=first)
            schedule("traffic", dedupe_key="often")
        record("scheduled")
        if is_gate_open("enough"):
            return
        time.sleep(0.05)


def use_what_is_stored():
    """Every key finds its job, and every result opens."""
    assert schedule("echo", idempotency_key="done") == named("succeeded")
    assert add_named("echo", "scheduled", delay="1h", dedupe_key="later") == named("scheduled")
    tasks = Job.objects.filter(params__task=add.module_path)
    assert add_keyed_task(add, 9, 9, idempotency_key="sum") == tasks.get(params__args=[3, 4])
    twin = tasks.get(dedupe_key="sum")
    assert add_keyed_task(add, 1, 1, dedupe_key="sum") == twin
    assert add.get_result(str(tasks.get(params__args=[1, 2]).pk)).return_value == 3
    failure = divide.get_result(str(Job.objects.get(params__args=[1, 0], original=None).pk))
    assert failure.errors[0].exception_class is ZeroDivisionError
    assert "Out of paper" in named("failed").history.get().error
    assert named("failed").follow_ups.get().status == "succeeded"
    assert IntervalLock.objects.get(name="nightly").paused
    assert run_jobs(methods=["echo", QUEUE]) == []


def finish_what_is_stored():
    """On today's code: everything that was waiting runs, in its order."""
    other = add_keyed_task(negate, 1, idempotency_key="sum")
    for method in ("echo", QUEUE):
        Scheduler().resume(method)
    named("failed").delete()
    ran = [job.params.get("name") for job in run_jobs("3h", raise_errors=False)]
    for earlier, later in [
        ("ready", "after"),
        ("ready", "after its end"),
        ("first in line", "second in line"),
        ("backing off", "behind a retry"),
    ]:
        assert ran.index(earlier) < ran.index(later)
    assert named("after a failure").status == "cancelled"
    assert named("ready").result == named("ready").params
    assert other.wait("1s").result == -1
    sums = Job.objects.filter(params__task=add.module_path).values_list("result", flat=True)
    assert sorted(sums) == [2, 3, 7, 11]
    assert not Job.objects.filter(finished_at=None).exists()
