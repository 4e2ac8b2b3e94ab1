"""Workers and processors that die, freeze or only seem to."""

import os
import signal
import time

import pytest

from task_coordinator import Processor, every, schedule, schedule_many
from task_coordinator.models import Job, Lease
from tests.support import SUPERVISOR, WORKERS, holds_for, is_alive, wait_for_status, wait_until
from tests.testapp.models import Note
from tests.testapp.unruly import entry, hearing

ONE = ("--processes", "1")
LEASE = 3
SHORT_LEASE = {"LEASE": f"{LEASE}s"}
ECHO = "tests.testapp.handlers.echo"


def row(job):
    return Job.objects.filter(pk=job.pk).values().get()


def test_job_of_a_killed_worker_times_out_and_the_worker_is_replaced(site, ledger):
    # No lease could run out in this time, so it is the supervisor that sees to the job.
    site.configure(
        JOB_HANDLERS={"hold": entry("hold", handle_timeout=ECHO), "die": entry("die")},
        TASK_COORDINATOR={"LEASE": "10min"},
    )
    job, waiting = schedule("hold"), schedule("hold", {"gate": "open"})
    ledger.open_gate("open")
    processor = site.start(*ONE)

    os.kill(ledger.wait("start", job).pid, signal.SIGKILL)

    assert "signal 9 (SIGKILL)" in wait_for_status(job, "timed-out").error
    wait_for_status(job.follow_ups.get(), "succeeded")
    assert wait_for_status(waiting, "succeeded").attempt == 1
    assert "exit code 7" in wait_for_status(schedule("die", {"code": 7}), "timed-out").error
    assert ledger.count("start", job) == 1
    assert processor.stop() == 0
    assert not Lease.objects.exists()


def test_dead_processor_leaves_one_job_in_doubt_for_each_slot(site, ledger):
    site.configure(
        JOB_HANDLERS={"hold": entry("hold", handle_timeout=ECHO)}, TASK_COORDINATOR=SHORT_LEASE
    )
    schedule_many("hold", [{}] * 20)
    processor = site.start(*ONE, "--concurrency", "2")
    ledger.wait("start", count=2)
    in_doubt = {entry.job for entry in ledger.entries("start")}

    processor.kill()
    ledger.open_gate()

    with Processor():
        wait_until(lambda: Job.objects.filter(status="succeeded").count() == 20)
        wait_until(lambda: Lease.objects.count() == 1)
    assert set(Job.objects.filter(status="timed-out").values_list("id", flat=True)) == in_doubt
    assert {job.original_id for job in Job.objects.filter(method="hold:timeout")} == in_doubt
    starts = [entry.job for entry in ledger.entries("start")]
    assert len(starts) == len(set(starts)) == 22


@pytest.mark.slow
def test_crashes_are_recorded_within_the_promised_times_by_default(site, ledger):
    site.configure(JOB_HANDLERS={"hold": entry("hold")})
    first = schedule("hold")
    processor = site.start(*ONE)
    os.kill(ledger.wait("start", first).pid, signal.SIGKILL)
    killed = time.time()
    assert wait_for_status(first, "timed-out").finished_at.timestamp() - killed < 1

    second = schedule("hold")
    ledger.wait("start", second)
    with Processor():
        processor.kill()
        killed = time.time()
        assert wait_for_status(second, "timed-out").finished_at.timestamp() - killed < 15


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker", "processor"])
def test_crash_frees_the_key_the_limit_and_the_schedule(site, ledger, victim):
    site.configure(
        JOB_HANDLERS={"hold": entry("hold"), "limited": entry("hold", concurrency=1)},
        TASK_COORDINATOR=SHORT_LEASE,
    )
    keyed = [schedule("hold", serial_key="account") for _ in range(2)]
    limited = [schedule("limited") for _ in range(2)]
    ticking = every("often", "hold", interval="200ms")
    processor = site.start(*ONE, "--concurrency", "4")
    ledger.wait("start", count=3)

    if victim == "worker":
        processor.kill(WORKERS)
    else:
        processor.kill()
        site.start(*ONE)
    wait_until(lambda: Job.objects.filter(status="timed-out").count() == 3)
    ledger.open_gate()

    for lost, successor in (keyed, limited):
        wait_for_status(lost, "timed-out")
        wait_for_status(successor, "succeeded")
    wait_until(ticking.runs.filter(status="succeeded").exists)


@pytest.mark.slow
@pytest.mark.parametrize("retries", [0, 1])
def test_poison_job_uses_up_only_its_own_attempts(site, ledger, retries):
    site.write_module(
        "mixed",
        """
        from tests.testapp import handlers

        def handle(job):
            return (handlers.die if job.params else handlers.echo)(job)
        """,
    )
    good = "good" if retries == 0 else "mixed"
    handlers = {"good": entry("echo"), "mixed": entry("echo", retries=2, backoff="0s")}
    site.configure(JOB_HANDLERS=handlers)
    schedule_many(good, [{}] * 500)
    poison = schedule("mixed", {"poison": True})
    schedule_many(good, [{}] * 500)

    served = {**handlers, "mixed": {**handlers["mixed"], "handle": "mixed.handle"}}
    site.burst(*ONE, settings={"JOB_HANDLERS": served})

    assert wait_for_status(poison, "timed-out").attempt == ledger.count("start", poison) == 3
    assert Job.objects.filter(status="succeeded").count() == 1000
    assert not Job.objects.exclude(pk=poison.pk).filter(attempt__gt=retries + 1).exists()


@pytest.mark.slow
@pytest.mark.postgres
def test_job_of_five_leases_is_not_taken_for_dead_even_while_draining(site, ledger):
    site.configure(
        JOB_HANDLERS={"hold": entry("hold", retries=1), "busy": entry("hold_the_gil", retries=1)},
        TASK_COORDINATOR=SHORT_LEASE,
    )
    jobs = [schedule("hold"), schedule("busy", {"seconds": 5 * LEASE})]
    processors = [site.start(*ONE, "--method", job.method) for job in jobs]
    ledger.wait("start", count=2)

    with Processor():
        processors[0].signal(signal.SIGTERM)
        wait_for_status(jobs[1], "succeeded", timeout=60)
        ledger.open_gate()
        wait_for_status(jobs[0], "succeeded")

    assert ledger.count("start") == 2
    assert processors[0].wait() == 0


@pytest.mark.postgres
def test_zombie_changes_nothing_and_its_successor_is_warned(site, ledger):
    site.configure(
        JOB_HANDLERS={
            "once": entry("hold"),
            "again": entry("hold", retries=1, backoff="0s", concurrency=1),
            "atomic": entry("write_note", atomic=True),
        },
        TASK_COORDINATOR=SHORT_LEASE,
    )
    once, atomic = schedule("once"), schedule("atomic", {"gate": "gate"})
    again = schedule("again", {"gate": "late"}, serial_key="account")
    behind = schedule("again", {"gate": "late"}, serial_key="account")
    zombie = site.start(*ONE, "--concurrency", "3")
    ledger.wait("start", count=3)
    ledger.wait("wrote")
    zombie.freeze()

    with hearing(), Processor():
        ledger.wait("start", again, count=2)
        assert ledger.count("possible_overrun", again) == 1
        before = [row(job) for job in (once, atomic, again, behind)]
        ledger.open_gate()
        zombie.thaw()
        wait_until(lambda: ledger.count("end") == 3 or not is_alive(ledger.wait("wrote").pid))
        assert zombie.stop() == 0

        after = [row(job) for job in (once, atomic, again, behind)]
        ledger.open_gate("late")
        assert after == before
        assert [values["status"] for values in after] == ["timed-out"] * 2 + ["running", "blocked"]
        assert not Note.objects.exists()
        wait_for_status(behind, "succeeded")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["swallow", "hold_the_gil", "breed"])
def test_workers_and_their_children_never_outlive_their_supervisor(site, ledger, name):
    site.configure(JOB_HANDLERS={"hung": entry(name)}, TASK_COORDINATOR=SHORT_LEASE)
    job = schedule("hung")
    processor = site.start(*ONE)
    pids = [ledger.wait("start", job).pid]
    if name == "breed":
        pids.append(ledger.wait("bred").data["pids"][0])
    processor.tree()

    processor.kill(SUPERVISOR)

    with Processor():
        wait_for_status(job, "timed-out")
        assert not any(map(is_alive, pids))


@pytest.mark.slow
@pytest.mark.postgres
def test_worker_of_a_frozen_supervisor_ends_its_job_before_another_starts(site, ledger):
    site.configure(
        JOB_HANDLERS={"hung": entry("hold_stubbornly", retries=1, backoff="0s")},
        TASK_COORDINATOR=SHORT_LEASE,
    )
    job = schedule("hung")
    processor = site.start(*ONE)
    worker = ledger.wait("start", job).pid
    processor.freeze(SUPERVISOR)

    with Processor():
        ledger.wait("start", job, count=2)
        was_alive = is_alive(worker)
        ledger.open_gate()

    assert not was_alive


@pytest.mark.sqlite
@pytest.mark.slow
def test_on_sqlite_a_processor_lives_as_long_as_its_process(site, ledger):
    site.configure(JOB_HANDLERS={"hold": entry("hold")}, TASK_COORDINATOR={"LEASE": "500ms"})
    job = schedule("hold")
    processor = site.start(*ONE)
    ledger.wait("start", job)
    processor.freeze()

    with Processor():
        holds_for(lambda: row(job)["status"] == "running", 2)
        processor.kill()
        wait_for_status(job, "timed-out")


@pytest.mark.slow
def test_dead_processors_job_is_left_to_one_that_knows_its_method(site, ledger):
    handlers = {"hold": entry("hold"), "echo": entry("echo")}
    site.configure(JOB_HANDLERS=handlers, TASK_COORDINATOR=SHORT_LEASE)
    job = schedule("hold")
    processor = site.start(*ONE)
    ledger.wait("start", job)
    processor.kill()

    site.start(*ONE, settings={"JOB_HANDLERS": {"echo": entry("echo")}})
    holds_for(lambda: row(job)["status"] == "running", 2 * LEASE)

    with Processor("echo"):
        wait_for_status(job, "timed-out")


@pytest.mark.slow
@pytest.mark.postgres
def test_query_of_a_killed_worker_does_not_commit(site, ledger, postgres):
    site.configure(JOB_HANDLERS={"write": entry("query_unheeding")})
    job = schedule("write", {"seconds": 20})
    processor = site.start(*ONE)

    def is_inserting():
        with postgres.connect() as connection:
            query = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
            return connection.execute(query).fetchone()

    wait_until(is_inserting)
    processor.kill(WORKERS)

    wait_for_status(job, "timed-out")
    wait_until(lambda: not is_inserting())
    assert not Note.objects.exists()
