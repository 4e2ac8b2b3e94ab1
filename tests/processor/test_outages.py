"""A database that restarts, turns read-only, or lies behind a failing network."""

import signal

import pytest

from task_coordinator import Processor, schedule
from task_coordinator.models import Job, Lease
from tests.support import (
    SUPERVISOR,
    TO_CLIENT,
    TO_SERVER,
    holds_for,
    is_alive,
    wait_for_status,
    wait_until,
)
from tests.testapp.models import Note
from tests.testapp.unruly import entry

pytestmark = pytest.mark.postgres
slow = pytest.mark.slow

ONE = ("--processes", "1")
LEASE = 4
SETTINGS = {"LEASE": f"{LEASE}s", "POLL_INTERVAL": "200ms"}
CLAIM = b"candidates"


@pytest.fixture(autouse=True)
def _configure(site):
    site.configure(
        TASK_COORDINATOR=SETTINGS,
        JOB_HANDLERS={
            "echo": entry("echo"),
            "hold": entry("hold"),
            "stubborn": entry("hold_stubbornly", retries=1, backoff="0s"),
            "retryable": entry("hold", retries=1, backoff="0s"),
            "atomic": entry("write_note", atomic=True, retries=1, backoff="0s"),
        },
    )


def start_leased(site, via=None, **options):
    """It prepares no statement, so that the proxy can tell each by its text."""
    databases = {"default": site.database(via=via, OPTIONS={"prepare_threshold": None})}
    processor = site.start(*ONE, settings={"DATABASES": databases}, **options)
    wait_until(Lease.objects.filter(pid=processor.pid).exists)
    return processor


def finish_unanswered(job, ledger, proxy, role, statement):
    """The job's success commits, and the connection is lost before the reply."""
    fault = proxy.drop(role, TO_CLIENT, after=statement)
    ledger.open_gate()
    wait_for_status(job, "succeeded")
    proxy.cut(role)
    proxy.heal(fault)


def status(job):
    job.refresh_from_db()
    return job.status


@pytest.mark.parametrize("seconds", [0, pytest.param(60, marks=[slow, pytest.mark.timeout(180)])])
def test_processor_rides_out_a_crash_and_saves_the_outcomes_it_held(
    site, ledger, postgres, seconds
):
    finished, running = schedule("hold"), schedule("hold", {"gate": "late"})
    processor = site.start(*ONE, "--concurrency", "2")
    ledger.wait("start", count=2)

    postgres.crash()
    ledger.open_gate()
    ledger.wait("end", finished)
    holds_for(lambda: processor.returncode is None, seconds)
    postgres.start()

    assert wait_for_status(finished, "succeeded").result == {"attempt": 1}
    wait_for_status(schedule("echo"), "succeeded")
    ledger.open_gate("late")
    wait_for_status(running, "succeeded")
    assert ledger.count("start") == 3
    assert processor.stop() == 0


@slow
def test_after_an_outage_nobody_is_judged_before_it_could_come_back(site, ledger, proxy):
    job = schedule("hold")
    site.start(*ONE, via=proxy)
    ledger.wait("start", job)
    start_leased(site, via=proxy)

    proxy.refuse()
    proxy.cut()
    holds_for(lambda: status(job) == "running", LEASE + 1)
    proxy.heal()

    holds_for(lambda: status(job) == "running", LEASE + 2)
    ledger.open_gate()
    wait_for_status(job, "succeeded")


@slow
def test_work_resumes_after_sessions_have_been_read_only(site, ledger, postgres):
    job = schedule("hold")
    processor = site.start(*ONE)
    ledger.wait("start", job)

    with postgres.connect() as admin:
        try:
            admin.execute("ALTER SYSTEM SET default_transaction_read_only = on")
            admin.execute("SELECT pg_reload_conf()")
            processor.wait_for_output("read-only")
            ledger.open_gate()
            processor.wait_for_output("dispatcher cannot use")
        finally:
            admin.execute("ALTER SYSTEM RESET default_transaction_read_only")
            admin.execute("SELECT pg_reload_conf()")

    wait_for_status(job, "succeeded")
    wait_for_status(schedule("echo"), "succeeded")


@slow
@pytest.mark.parametrize("role", ["dispatcher", "listener", "coordinator", "heartbeat"])
def test_work_resumes_when_a_connection_silently_stops_answering(site, ledger, proxy, role):
    # Only the listener's test goes without polling, which would hide its silence.
    polling = "1h" if role == "listener" else "200ms"
    site.configure(TASK_COORDINATOR={"LEASE": "8s", "POLL_INTERVAL": polling})
    held = schedule("retryable")
    processor = site.start(*ONE, "--concurrency", "2", via=proxy)
    ledger.wait("start", held)
    wait_until(lambda: proxy.links(role))

    proxy.drop(role, new=False)

    wait_for_status(schedule("echo", delay="100ms"), "succeeded")
    processor.wait_for_output(f"The {role} has reached the database again")
    ledger.open_gate()
    assert wait_for_status(held, "succeeded").attempt == 1


@slow
def test_renewal_whose_reply_never_comes_does_not_cost_the_lease(site, ledger, proxy):
    site.configure(TASK_COORDINATOR={"LEASE": "8s"})
    job = schedule("retryable")
    processor = start_leased(site, via=proxy)
    ledger.wait("start", job)

    reply = proxy.drop("heartbeat", TO_CLIENT, after=b"UPDATE", new=False)
    wait_until(lambda: reply.hits)
    proxy.drop("heartbeat", new=False)  # So the server never hears that the client has given up.

    processor.wait_for_output("The heartbeat has reached the database again")
    ledger.open_gate()
    assert wait_for_status(job, "succeeded").attempt == 1


@slow
def test_health_file_goes_stale_while_a_worker_cannot_claim(site, proxy, tmp_path):
    health = tmp_path / "health"
    processor = site.start(*ONE, "--health-file", health, via=proxy)
    wait_until(health.exists)

    proxy.drop("dispatcher")
    processor.wait_for_output("dispatcher cannot use")
    beat = Lease.objects.get().heartbeat_at
    wait_until(lambda: (Lease.objects.get().heartbeat_at - beat).total_seconds() > 1)
    health.unlink()

    holds_for(lambda: not health.exists(), LEASE / 2)
    proxy.heal()
    wait_until(health.exists)


@slow
def test_cut_off_processor_stops_only_what_another_could_start_and_in_time(site, ledger, proxy):
    replaceable, unique = schedule("stubborn"), schedule("hold")
    site.start("--processes", "2", via=proxy)
    worker = ledger.wait("start", replaceable).pid
    ledger.wait("start", unique)

    proxy.drop()

    with Processor():
        ledger.wait("start", replaceable, count=2)
        was_alive, had_ended = is_alive(worker), ledger.count("end", unique)
        wait_for_status(unique, "timed-out")
        ledger.open_gate()
    assert (was_alive, had_ended) == (False, 0)
    ledger.wait("end", unique)
    proxy.heal()
    wait_for_status(schedule("echo"), "succeeded")
    assert (status(unique), status(replaceable)) == ("timed-out", "succeeded")


@pytest.mark.parametrize("reply", [pytest.param("late", marks=slow), "lost"])
def test_signal_during_a_claim_leaves_no_job_running_or_timed_out(site, ledger, proxy, reply):
    processor = start_leased(site, via=proxy)
    fault = proxy.drop("dispatcher", TO_CLIENT, after=CLAIM)
    job = schedule("echo")
    wait_for_status(job, "running")

    processor.signal(signal.SIGTERM)
    processor.wait_for_output("Stopping")
    if reply == "lost":
        proxy.cut("dispatcher")
    proxy.heal(fault)

    assert processor.wait() == 0
    assert (status(job), job.attempt, ledger.count("start")) == ("ready", 0, 0)


@slow
def test_claim_that_commits_after_the_reconnect_is_handed_back(site, ledger, proxy):
    processor = start_leased(site, via=proxy)
    fault = proxy.drop("dispatcher", TO_SERVER, after=CLAIM, new=False)
    job = schedule("echo")
    wait_until(lambda: fault.hits)
    due = job.run_at
    job.reschedule(due.replace(year=2999))
    processor.wait_for_output("dispatcher has reached the database again")
    processor.freeze()
    Job.objects.filter(pk=job.pk).update(status="ready", run_at=due)

    proxy.heal()

    wait_for_status(job, "running")
    processor.thaw()
    assert wait_for_status(job, "succeeded").attempt == ledger.count("start") == 1


@slow
def test_claim_that_was_revoked_before_its_reply_was_read_never_starts(site, ledger, proxy):
    site.configure(TASK_COORDINATOR={**SETTINGS, "LEASE": "12s"})
    processor = start_leased(site, via=proxy)
    fault = proxy.drop("dispatcher", TO_CLIENT, after=CLAIM)
    job = wait_for_status(schedule("echo"), "running")
    processor.freeze()
    with Processor("hold"):
        wait_for_status(job, "timed-out")
    proxy.heal(fault)

    processor.thaw(SUPERVISOR)
    wait_until(Lease.objects.filter(expires_at__gt=job.finished_at).exists)
    processor.thaw()

    wait_for_status(schedule("echo"), "succeeded")
    assert ledger.count("start", job) == 0


@slow
@pytest.mark.parametrize("method", ["hold", "retryable"])
def test_outcome_whose_reply_is_lost_is_recorded_once(site, ledger, proxy, method):
    job = schedule(method)
    processor = start_leased(site, via=proxy, env={"HEAR_SIGNALS": "1"})
    ledger.wait("start", job)

    finish_unanswered(job, ledger, proxy, "dispatcher", b"succeeded")

    wait_for_status(schedule("echo"), "succeeded")
    assert processor.stop() == 0
    assert ledger.count("job_finished", job) == ledger.count("start", job) == 1


@slow
def test_atomic_job_whose_commit_goes_unanswered_has_succeeded(site, ledger, proxy):
    job = schedule("atomic", {"gate": "gate"})
    processor = site.start(*ONE, via=proxy, env={"HEAR_SIGNALS": "1"})
    ledger.wait("wrote", job)

    finish_unanswered(job, ledger, proxy, "", b"COMMIT")

    assert ledger.wait("job_finished", job).data["status"] == "succeeded"
    assert processor.stop() == 0
    assert (status(job), Note.objects.count(), job.history.count()) == ("succeeded", 1, 0)


@slow
def test_idle_processor_stops_without_waiting_for_a_database_that_is_down(site, postgres):
    processor = start_leased(site)
    postgres.stop()
    processor.wait_for_output("dispatcher cannot use")

    assert processor.stop() == 0


@slow
def test_stopping_processor_waits_for_the_database_to_save_an_outcome(site, ledger, postgres):
    job = schedule("hold")
    processor = site.start(*ONE)
    ledger.wait("start", job)
    postgres.stop()
    processor.signal(signal.SIGTERM)
    ledger.open_gate()

    holds_for(lambda: processor.returncode is None, 2)
    postgres.start()

    assert processor.wait() == 0
    assert status(job) == "succeeded"


@slow
@pytest.mark.parametrize(
    ("module", "chore", "role"),
    [
        ("upkeep.timekeeping", "Promotion", "coordinator"),
        ("worker.dispatcher", "Dispatcher", "dispatcher"),
    ],
)
def test_dead_loop_ends_the_processor_with_an_error(site, module, chore, role):
    site.write_module(
        "faulty",
        f"""
        from task_coordinator.processor.{module} import {chore}

        def handle(job):
            pass

        {chore}.step = lambda self: 1 / 0
        """,
    )

    processor = site.manage("runprocessor", *ONE, settings={"JOB_HANDLERS": {"a": "faulty.handle"}})

    assert processor.returncode == 1
    assert f"The {role} has died" in processor.output


@slow
def test_outcome_that_the_databases_encoding_refuses_holds_up_no_other(site, postgres):
    with postgres.connect() as admin:
        admin.execute("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    site.callback(postgres.drop_database, "latin")
    site.configure(
        DATABASES={"default": site.database(NAME="latin")},
        JOB_HANDLERS={name: entry(name) for name in ("odd_result", "odd_error", "odd_snooze")},
    )

    script = site.python(
        """
        from django.core.management import call_command
        from task_coordinator import Processor, schedule

        call_command("migrate", "task_coordinator", verbosity=0)
        params = {"kind": "snowman", "delay": "1h"}
        jobs = [schedule(f"odd_{name}", params) for name in ("result", "error", "snooze")]
        with Processor(concurrency=3):
            for job in jobs:
                print("=>", job.wait("30s").status, job.error.splitlines()[-1])
        """
    )

    assert script.wait(60) == 0
    assert "=> succeeded The result was not stored" in script.output
    assert r"=> failed RuntimeError: \u2603" in script.output
    assert "=> failed Snooze's params could not be stored" in script.output
