"""A write that the database keeps refusing, or slow housekeeping, holds up no other work."""

import pytest
from django.db import connection
from django.utils import timezone

from task_coordinator import Processor, schedule, schedule_many
from tests.support import handler, holds_for, wait_for_status, wait_until
from tests.support.factories import JobFactory
from tests.support.settling import assert_settles

pytestmark = [pytest.mark.postgres, pytest.mark.slow]

ONE = ("--processes", "1")
CAUSE = "the auditor objects"


@pytest.fixture
def refuse(site):
    """`refuse(event, condition)` adds a trigger on jobs that raises. `refuse.stop()` drops it."""
    site.configure(
        JOB_HANDLERS={name: handler(name) for name in ("echo", "fail", "hold")},
        TASK_COORDINATOR={"LEASE": "6s"},
    )

    def add(event, condition):
        connection.cursor().execute(
            f"""CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS
                $$ BEGIN RAISE '{CAUSE}'; END $$;
            CREATE TRIGGER refuse BEFORE {event} ON task_coordinator_job
                FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION refuse()"""
        )

    add.stop = lambda: connection.cursor().execute("DROP FUNCTION IF EXISTS refuse CASCADE")
    yield add
    add.stop()


def problems(site):
    return site.manage("jobstatus").output.partition("\n\n")[0]


@pytest.mark.parametrize(("method", "status"), [("echo", "succeeded"), ("fail", "failed")])
def test_outcome_that_cannot_be_written_holds_up_no_job_and_is_reported(
    site, postgres, ledger, refuse, method, status
):
    stuck = schedule(method, priority=1)
    others = schedule_many("echo", [{}] * 5) + schedule_many("fail", [{}] * 5)
    refuse("UPDATE", f"NEW.id = {stuck.pk} AND NEW.finished_at IS NOT NULL")
    processor = site.start(*ONE)

    for job in others:
        wait_for_status(job, "succeeded", "failed", timeout=10)
    wait_until(lambda: CAUSE in (text := problems(site)) and f"#{stuck.pk}" in text)
    assert_settles(postgres, connection.settings_dict["NAME"], [processor])

    refuse.stop()
    assert wait_for_status(stuck, status).attempt == ledger.count("start", stuck) == 1
    wait_until(lambda: problems(site) == "No problems.")
    assert processor.output.count(CAUSE) == 1


def test_outcome_that_cannot_be_written_does_not_keep_a_processor_from_exiting(site, refuse):
    stuck = schedule("echo")
    refuse("UPDATE", "NEW.status = 'succeeded'")

    site.burst(*ONE, timeout=20)

    assert CAUSE in wait_for_status(stuck, "timed-out").error


def test_timeout_that_cannot_be_written_holds_up_no_other_recovery(site, refuse, small_batches):
    orphans = JobFactory.create_batch(2 * small_batches, status="running", claim=1, processor=1)
    other = JobFactory(status="running", claim=1, processor=1)
    refuse("UPDATE", f"NEW.id <> {other.pk}")

    with Processor():
        wait_for_status(other, "timed-out")
        wait_until(lambda: CAUSE in problems(site))
        refuse.stop()
        for job in orphans:
            wait_for_status(job, "timed-out")


def test_claim_that_is_refused_holds_up_no_other_method(site, refuse):
    schedule("fail", priority=1)
    others = schedule_many("echo", [{}] * 200)
    refuse("UPDATE", "NEW.method = 'fail'")

    with Processor():
        wait_for_status(others[-1], "succeeded", timeout=10)
        wait_until(lambda: CAUSE in problems(site))


def test_failing_chore_keeps_its_connection_and_is_logged_once(site, ledger, refuse):
    JobFactory(status="succeeded", finished_at=timezone.now().replace(year=2000))
    refuse("DELETE", "true")
    running = schedule("hold")
    processor = site.start(*ONE)
    processor.wait_for_output(CAUSE)

    def sessions():
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT pid FROM pg_stat_activity WHERE application_name LIKE 'task_coordinator%'"
            )
            return set(cursor.fetchall())

    ledger.wait("start", running)
    before = wait_until(lambda: len(found := sessions()) == 5 and found)
    holds_for(lambda: sessions() == before, 1.5)
    running.cancel()
    wait_for_status(running, "cancelled", timeout=5)
    wait_until(lambda: CAUSE in problems(site))
    assert processor.output.count(CAUSE) == 1


@pytest.mark.parametrize(
    "keywords", [{"delay": "1ms"}, {"expires": "1ms"}, {"serial_key": "stuck"}], ids=str
)
def test_waiting_job_that_cannot_be_moved_on_holds_up_no_other(site, refuse, keywords):
    stuck = schedule("fail", **keywords)
    refuse("UPDATE", f"NEW.id = {stuck.pk}")
    others = [schedule("echo", delay="1ms"), schedule("echo", serial_key="k")]
    others += [schedule("echo", after=others), schedule("fail", expires="1ms")]

    with Processor():
        for job in others:
            wait_for_status(job, "succeeded", "cancelled", timeout=10)
        wait_until(lambda: CAUSE in problems(site))


def test_method_whose_outcomes_are_all_refused_is_not_run_to_its_end(site, ledger, refuse):
    refuse("UPDATE", "NEW.method = 'echo' AND NEW.status = 'succeeded'")
    schedule_many("echo", [{}] * 150, priority=1)
    other = schedule("fail")

    site.start(*ONE)

    wait_for_status(other, "failed")
    assert ledger.count("start", method="echo") < 150
