"""Handlers that will not stop when they are asked to."""

import psutil
import pytest

from task_coordinator import Processor, schedule
from tests.support import holds_for, is_alive, wait_for_status, wait_until
from tests.testapp.models import Note
from tests.testapp.unruly import entry, hearing

ONE = ("--processes", "1")
slow = pytest.mark.slow


def status(job):
    job.refresh_from_db()
    return job.status


def test_handler_that_swallows_everything_dies_with_its_children_but_not_its_neighbour(
    site, ledger
):
    site.configure(JOB_HANDLERS={"hung": entry("breed", timeout="1s"), "hold": entry("hold")})
    job, neighbour = schedule("hung"), schedule("hold")
    processor = site.start("--processes", "2")
    children = ledger.wait("bred").data["pids"]
    processor.tree()

    assert "process was killed" in wait_for_status(job, "timed-out").error

    assert not psutil.pid_exists(ledger.wait("start", job).pid)
    wait_until(lambda: not any(map(is_alive, children)))
    assert ledger.count("swallowed") == 1
    assert (job.finished_at - job.started_at).total_seconds() >= 3
    ledger.open_gate()
    assert wait_for_status(neighbour, "succeeded").attempt == 1


@slow
@pytest.mark.parametrize("name", ["swallow", "hold_the_gil", "async_swallow", "block_the_loop"])
def test_hung_handler_is_killed_on_time_and_before_its_retry(site, ledger, name):
    site.configure(JOB_HANDLERS={"hung": entry(name, timeout="500ms", retries=1, backoff="0s")})
    job = schedule("hung")
    site.start("--processes", "2")

    ledger.wait("start", job, count=2)

    assert not psutil.pid_exists(ledger.wait("start", job).pid)
    attempt = job.history.get()
    assert 2.5 <= (attempt.finished_at - attempt.started_at).total_seconds() < 5
    assert "longer than 500ms" in wait_for_status(job, "timed-out").error


@slow
def test_sleep_on_the_main_thread_is_interrupted_and_the_worker_lives_on(site, ledger):
    site.configure(JOB_HANDLERS={"hung": entry("sleep", timeout="300ms"), "where": entry("where")})
    job, later = schedule("hung", priority=1), schedule("where")

    site.burst(*ONE, "--concurrency", "1")

    assert "time.sleep" in wait_for_status(job, "timed-out").error
    assert later.wait("1s").result == {"main": True, "pid": ledger.wait("end", job).pid}


@slow
@pytest.mark.parametrize("name", ["swallow", "async_swallow"])
def test_process_with_a_stuck_slot_is_replaced_and_killed_after_its_other_jobs(site, ledger, name):
    site.configure(
        JOB_HANDLERS={
            "neighbour": entry("count_cut_sleeps"),
            "hung": entry(name, timeout="200ms"),
            "where": entry("where"),
        }
    )
    neighbour = schedule("neighbour")
    processor = site.start(*ONE, "--concurrency", "3")
    stuck = ledger.wait("start", neighbour).pid
    job = schedule("hung")

    wait_until(lambda: len(processor.workers()) == 2)
    assert schedule("where").wait("30s").result["pid"] != stuck
    assert status(job) == "running"

    ledger.open_gate()
    assert wait_for_status(neighbour, "succeeded").result == 0
    wait_for_status(job, "timed-out")
    assert not psutil.pid_exists(stuck)


@slow
def test_cancelled_job_stays_running_until_its_handler_is_dead(site, ledger):
    site.configure(JOB_HANDLERS={"hung": entry("swallow", retries=1)})
    job = schedule("hung")
    site.start(*ONE)
    worker = ledger.wait("start", job).pid

    job.cancel()

    wait_for_status(job, "cancelled")
    assert not is_alive(worker)


@slow
def test_handler_can_terminate_a_process_that_it_forked(site):
    site.configure(JOB_HANDLERS={"fork": entry("terminate_a_fork")})
    job = schedule("fork")

    site.burst(*ONE)

    assert job.wait("1s").result == {"code": -15, "stopping": False}


@slow
def test_async_handler_that_never_awaits_is_interrupted_and_its_neighbours_go_on(site, ledger):
    site.configure(
        JOB_HANDLERS={"hog": entry("hog_the_loop", timeout="100ms"), "hold": entry("async_hold")}
    )
    neighbour = schedule("hold")
    site.start(*ONE, "--concurrency", "2")
    ledger.wait("start", neighbour)

    job = wait_for_status(schedule("hog"), "timed-out")

    assert Note.objects.filter(job_id=job.pk).exists()
    ledger.open_gate()
    wait_for_status(neighbour, "succeeded")


@pytest.mark.parametrize("name", ["echo", pytest.param("async_echo", marks=slow)])
def test_stuck_thread_of_an_embedded_processor_times_out_all_the_same(site, ledger, name):
    site.configure(
        JOB_HANDLERS={"hung": entry("hold_stubbornly", timeout="1s"), "echo": entry(name)}
    )
    job, successor = schedule("hung", serial_key="a"), schedule("echo", serial_key="a")

    with hearing(), Processor():
        try:
            wait_for_status(job, "timed-out")
            wait_for_status(successor, "succeeded")
            assert ledger.count("possible_overrun", successor) == 1
        finally:
            ledger.open_gate()
        ledger.wait("end", job)
        holds_for(lambda: status(job) == "timed-out", 0.3)
        wait_for_status(schedule("echo", serial_key="a"), "succeeded")

    assert ledger.count("possible_overrun") == 1
