"""Once nothing can run, a processor is idle, whatever came before."""

from datetime import timedelta

import pytest
from django.db import connection
from django.utils import timezone

from task_coordinator import every, schedule, schedule_many
from task_coordinator.models import IntervalLock, Job
from tests.store.driver import callers, statuses
from tests.support import handler, wait_for_status, wait_until
from tests.support.settling import assert_settles

__all__ = ["callers"]

pytestmark = [pytest.mark.postgres, pytest.mark.slow]

ONE = ("--processes", "1")
CROWD = [{"n": n} for n in range(10)]
TINY_BATCHES = {"TEST_BATCH_SIZE": "3"}


@pytest.fixture(autouse=True)
def _handlers(site):
    site.configure(
        JOB_HANDLERS={
            **dict.fromkeys(["echo", "a", "b"], handler("echo")),
            "fail": handler("fail"),
            "hold": handler("hold"),
            "limited": handler("echo", concurrency=1),
            "rated": handler("echo", rate_limit="1/h"),
        }
    )


def lock(rows):
    list(rows.select_for_update())


def test_processor_settles_after_a_history_of_every_kind(site, postgres):
    cancelled, failed = schedule("echo", delay="1h"), schedule("fail")
    doomed = schedule_many("echo", CROWD, after=cancelled)
    schedule_many("echo", CROWD, after=failed)
    tolerant = schedule_many("echo", CROWD, after_finished=[cancelled, failed], serial_key="k")
    schedule_many("rated", CROWD)
    postponed = schedule_many("echo", CROWD)
    Job.objects.filter(pk__in=[job.pk for job in postponed]).update(
        run_at=timezone.now() + timedelta(days=1)
    )
    processor = site.start(*ONE, env=TINY_BATCHES)
    wait_for_status(failed, "failed")

    cancelled.cancel()

    wait_for_status(tolerant[-1], "succeeded")
    wait_until(lambda: set(statuses(*doomed)) == {"cancelled"})
    assert_settles(postgres, connection.settings_dict["NAME"], [processor])


def test_processor_settles_and_serves_while_a_caller_holds_rows_of_every_kind(
    site, postgres, ledger, callers
):
    heads = [schedule(method, priority=5) for method in ("a", "b", "limited")]
    parent = schedule("echo", delay="1h")
    schedule_many("echo", CROWD, after=parent)
    first_in_line, _ = schedule_many("echo", [{}] * 2, serial_key="k")
    due, expiring = schedule("echo", delay="1ms"), schedule("echo", expires="1ms")
    held = [*heads, parent, first_in_line, due, expiring]
    every("often", "echo", interval="100ms")
    caller = callers()
    caller.do(lock, Job.objects.filter(pk__in=[job.pk for job in held]))
    caller.do(lock, IntervalLock.objects.all())
    running = schedule("hold")
    processor = site.start(*ONE, "--concurrency", "2", env=TINY_BATCHES)
    ledger.wait("start", running)
    caller.do(lock, Job.objects.filter(pk=running.pk))
    ledger.open_gate()

    for method in ("a", "b", "echo"):
        wait_for_status(schedule(method, priority=-5), "succeeded", timeout=10)
    assert_settles(postgres, connection.settings_dict["NAME"], [processor])

    caller.end(commit=False)
    for job in (*heads, first_in_line, due, running):
        wait_for_status(job, "succeeded")


@pytest.mark.parametrize("keywords", [{}, {"delay": "1ms"}, {"serial_key": "k"}], ids=str)
def test_burst_does_not_wait_for_a_job_that_a_caller_holds(site, callers, keywords):
    held, free = schedule("a", **keywords), schedule("b", priority=-5)
    callers().do(lock, Job.objects.filter(pk=held.pk))

    site.burst(*ONE, timeout=20)

    assert statuses(held, free) == [held.status, "succeeded"]


def test_burst_still_waits_for_a_rate_limit(site):
    site.configure(JOB_HANDLERS={"rated": handler("echo", rate_limit="1/3s")})
    jobs = schedule_many("rated", [{}] * 2)
    site.burst(*ONE)
    assert statuses(*jobs) == ["succeeded"] * 2
