"""Stopping a processor, and replacing its workers."""

import signal
import threading

import pytest

from task_coordinator import Processor, schedule, schedule_many
from task_coordinator.models import Job, Lease
from tests.support import GROUP, SUPERVISOR, TREE, holds_for, wait_for_status, wait_until
from tests.testapp.unruly import entry

ONE = ("--processes", "1")
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("signum", "to"),
    [
        (signal.SIGTERM, SUPERVISOR),
        pytest.param(signal.SIGINT, GROUP, marks=slow),
        pytest.param(signal.SIGTERM, TREE, marks=slow),
        pytest.param(signal.SIGINT, TREE, marks=slow),
    ],
)
def test_signal_lets_running_jobs_finish_and_claims_no_more(site, ledger, signum, to):
    names = {"hold": "hold", "async": "async_hold", "long": "snooze_when_stopping"}
    site.configure(JOB_HANDLERS={method: entry(name) for method, name in names.items()})
    *held, long = [schedule(method) for method in names]
    processor = site.start(*ONE, "--concurrency", "4")
    ledger.wait("start", count=3)

    processor.signal(signum, to)

    wait_for_status(long, "ready")
    late = schedule("hold")
    ledger.open_gate()
    assert processor.wait() == 0
    assert [job.wait("1s").status for job in held] == ["succeeded"] * 2
    assert (wait_for_status(long, "ready").params, long.attempt) == ({"position": 7}, 0)
    assert wait_for_status(late, "ready").attempt == 0
    assert "Traceback" not in processor.output
    assert not Lease.objects.exists()
    wait_until(lambda: not processor.tree())


@pytest.mark.parametrize("how", ["second signal", pytest.param("timeout", marks=slow)])
def test_impatient_stop_ends_jobs_as_at_a_timeout(site, ledger, how):
    site.configure(
        JOB_HANDLERS={"hung": entry("dawdle", handle_timeout="tests.testapp.handlers.echo")}
    )
    job = schedule("hung")
    processor = site.start(*ONE, *(["--shutdown-timeout", "300ms"] if how == "timeout" else []))
    ledger.wait("start", job)

    processor.signal(signal.SIGTERM)
    if how == "second signal":
        processor.wait_for_output("A second signal")
        processor.signal(signal.SIGINT)

    assert processor.wait() == 0
    assert "told to stop" in wait_for_status(job, "timed-out").error
    assert ledger.count("end", job) == 1
    assert job.follow_ups.get().status == "ready"


@slow
def test_impatient_stop_kills_what_will_not_stop(site, ledger):
    site.configure(JOB_HANDLERS={"hung": entry("swallow", retries=1)})
    jobs = schedule_many("hung", [{}] * 2)
    processor = site.start(*ONE, "--concurrency", "2", "--shutdown-timeout", "0s")
    ledger.wait("start", count=2)

    assert processor.stop() == 0

    assert [wait_for_status(job, "scheduled").attempt for job in jobs] == [1, 1]
    wait_until(lambda: not processor.tree())


@slow
def test_one_stop_that_a_wrapper_delivers_twice_is_not_a_second_signal(site, ledger):
    site.configure(JOB_HANDLERS={"hold": entry("hold")})
    job = schedule("hold")
    processor = site.start(*ONE)
    ledger.wait("start", job)

    processor.signal(signal.SIGINT, GROUP)
    processor.signal(signal.SIGTERM)

    processor.wait_for_output("A second signal")
    holds_for(lambda: not ledger.count("end"), 1)
    ledger.open_gate()
    assert processor.wait() == 0
    wait_for_status(job, "succeeded")


@slow
def test_signal_while_workers_start_is_a_clean_stop(site):
    processor = site.start(wait=False)
    processor.wait_for(processor.workers)

    processor.signal(signal.SIGINT, TREE)

    assert processor.wait() == 0
    assert "Traceback" not in processor.output


@slow
def test_stop_in_a_flood_hands_back_what_was_claimed_ahead(site, ledger):
    site.configure(JOB_HANDLERS={"echo": entry("echo", retries=1), "hold": entry("hold")})
    schedule_many("echo", [{}] * 30_000)
    processor = site.start("--concurrency", "2")
    ledger.wait("start", count=500)

    assert processor.stop() == 0

    started = {entry.job for entry in ledger.entries("start")}
    assert set(Job.objects.filter(status="succeeded").values_list("id", flat=True)) == started
    assert Job.objects.filter(status="ready", attempt=0).count() == 30_000 - len(started)


@slow
@pytest.mark.parametrize(("flag", "value"), [("--max-jobs", "2"), ("--max-memory", "1MB")])
def test_worn_workers_are_replaced_between_jobs(site, ledger, flag, value):
    site.configure(JOB_HANDLERS={"echo": entry("echo", retries=1)})
    schedule_many("echo", [{}] * 4)

    site.burst(*ONE, flag, value)

    assert Job.objects.filter(status="succeeded", attempt=1).count() == ledger.count("start") == 4
    assert len({entry.pid for entry in ledger.entries("start")}) == (2 if value == "2" else 4)


def test_embedded_processor_drains_restarts_and_leaves_nothing_behind(site, ledger):
    site.configure(JOB_HANDLERS={"long": entry("until_stopping"), "look": entry("async_dawdle")})
    threads, handlers = set(threading.enumerate()), list(map(signal.getsignal, signal.Signals))
    processor = Processor(concurrency=2)
    processor.stop()

    for method, timeout, status in (("long", None, "succeeded"), ("look", "0s", "timed-out")):
        job = schedule(method)
        processor.start().start()
        ledger.wait("start", job)
        assert list(map(signal.getsignal, signal.Signals)) == handlers
        processor.stop(timeout)
        processor.stop()
        assert job.wait("0s").status == status

    assert not Lease.objects.exists()
    wait_until(lambda: set(threading.enumerate()) <= threads)


@slow
@pytest.mark.parametrize("name", ["snooze_when_stopping", "async_write_when_stopping"])
def test_embedded_processor_drains_when_python_exits(site, ledger, name):
    site.configure(JOB_HANDLERS={"long": entry(name)})
    job = schedule("long")

    script = site.python(
        """
        import os
        from task_coordinator import Processor
        from tests.support.ledger import Ledger

        Processor().start()
        Ledger(os.environ["TEST_LEDGER"]).wait("start")
        """
    )

    assert script.wait() == 0
    job.refresh_from_db()
    assert (job.status, job.error) == ("ready" if "snooze" in name else "succeeded", "")
    assert not Lease.objects.exists()
