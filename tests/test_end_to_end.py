"""One pass through each feature, with a real processor."""

from datetime import timedelta

from task_coordinator import Processor, Scheduler, every, schedule, schedule_many
from task_coordinator.models import Job
from tests.support import handler, wait_for_status, wait_until
from tests.testapp.models import Note


def test_each_kind_of_outcome_is_recorded(site, ledger):
    site.configure(
        JOB_HANDLERS={
            "echo": handler("echo"),
            "async": handler("async_echo"),
            "flaky": handler("fail", retries=2, backoff="0s"),
            "broken": handler("fail", handle_failure="tests.testapp.handlers.echo"),
            "hung": handler("sleep", timeout="200ms", handle_timeout="tests.testapp.handlers.echo"),
            "hung.async": handler("async_sleep", timeout="200ms"),
            "atomic": handler("write_note", atomic=True),
            "crash": handler("die"),
        }
    )
    expected = {
        schedule("echo", {"n": 6.022e23}): "succeeded",
        schedule("async", {"n": 1}): "succeeded",
        schedule("flaky", {"times": 2}): "succeeded",
        schedule("broken"): "failed",
        schedule("hung"): "timed-out",
        schedule("hung.async"): "timed-out",
        schedule("atomic", {"text": "kept"}): "succeeded",
        schedule("atomic", {"text": "undone", "fail": True}): "failed",
        schedule("crash"): "timed-out",
    }

    site.burst()

    for job in expected:
        job.refresh_from_db()
    assert {job: job.status for job in expected} == expected
    assert Job.objects.get(method="echo").result == {"n": 6.022e23}
    assert Job.objects.get(method="flaky").history.count() == 2
    follow_ups = Job.objects.filter(original__isnull=False, status="succeeded")
    assert {job.method for job in follow_ups} == {"broken:failure", "hung:timeout"}
    assert [note.text for note in Note.objects.all()] == ["kept"]


def test_jobs_that_wait_are_promoted_in_order(site, ledger):
    site.configure(
        JOB_HANDLERS={
            "echo": handler("echo", retries=1),
            "limited": handler("echo", concurrency=1, rate_limit="5/200ms"),
        }
    )
    plain = schedule_many("echo", [{"n": n} for n in range(300)])
    serial = schedule_many("echo", [{"n": n} for n in range(10)], serial_key="account")
    limited = schedule_many("limited", [{}] * 12)
    delayed = schedule("echo", delay="300ms", idempotency_key="once")
    assert schedule("echo", idempotency_key="once") == delayed
    merged = schedule("echo", {"v": 1}, delay="1h", dedupe_key="one")
    assert schedule("echo", {"v": 2}, dedupe_key="one") == merged
    stale = schedule("echo", run_at=plain[0].run_at - timedelta(hours=1), expires="1min")
    last = schedule(
        "echo", after=[*plain, *serial, *limited, delayed, merged], after_finished=stale
    )

    processor = site.start("--concurrency", "4")

    wait_for_status(last, "succeeded")
    assert stale.wait("1s").status == "cancelled"
    assert merged.wait("1s").result == {"v": 2}
    ids = [job.id for job in serial]
    assert list(Job.objects.filter(id__in=ids).order_by("started_at")) == serial
    assert ledger.count("start") == Job.objects.count() - 1
    assert processor.stop() == 0


def test_embedded_processor_ticks_cancels_and_retries(site, ledger):
    site.configure(JOB_HANDLERS={"echo": handler("echo"), "hold": handler("hold")})
    ticking = every("often", "echo", interval="100ms")
    Scheduler().pause("hold")
    held = schedule("hold")

    with Processor(concurrency=2):
        wait_until(lambda: ticking.runs.filter(status="succeeded").count() >= 3)
        assert ledger.count("start", held) == 0
        Scheduler().resume("hold")
        ledger.wait("start", held)
        held.cancel()
        assert held.wait("10s").status == "cancelled"
        ledger.open_gate()
        held.retry()
        assert held.wait("10s").result == {"attempt": 2}

    assert ticking.delete()[0] == 1
    assert Job.objects.all().delete()[0] >= 4
