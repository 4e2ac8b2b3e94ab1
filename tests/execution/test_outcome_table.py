"""What a handler does, and how its attempt ends, in each kind of slot."""

from datetime import timedelta

import pytest
from django.utils import timezone

from task_coordinator import schedule
from task_coordinator.models import Job
from task_coordinator.testing import run_jobs
from tests.support import wait_for_status, wait_until
from tests.testapp.models import Note
from tests.testapp.unruly import entry

ECHO = "tests.testapp.handlers.echo"
UNRULY = "tests.testapp.unruly"
REPORT_ORIGINAL = f"{UNRULY}.report_original"


def history(job):
    return list(job.history.values_list("number", "status"))


def test_returned_value_is_stored_and_only_success_false_fails(slot):
    slot.serve(echo=slot.entry("echo"))
    values = {"big": 6.022e23, "text": "naïve '%s' {}", "nested": [{"a": None}], "success": 0}
    good, bad = schedule("echo", values), schedule("echo", {"success": False, "code": 402})

    assert wait_for_status(good, "succeeded").result == values
    assert (good.attempt, good.error, history(good)) == (1, "", [])
    assert good.run_at <= good.started_at <= good.finished_at
    assert wait_for_status(bad, "failed").result == {"success": False, "code": 402}


def test_whatever_a_handler_raises_fails_its_job_and_spares_its_slot(slot, ledger):
    causes = {
        "fail": "RuntimeError: Out of paper",
        "system_exit": "SystemExit: 3",
        "interrupt_itself": "KeyboardInterrupt",
    }
    slot.serve(**{name: slot.entry(name) for name in causes})

    for method, cause in causes.items():
        job = wait_for_status(schedule(method), "failed")
        assert job.error.startswith("Traceback")
        assert job.error.endswith(cause)
        assert history(job) == [(1, "failed")]
    assert len({entry.pid for entry in ledger.entries("start")}) == 1


def test_retries_bound_the_starts_and_abort_forgoes_them(slot, ledger):
    options = {"retries": 2, "backoff": "0s", "handle_failure": REPORT_ORIGINAL}
    slot.serve(fail=slot.entry("fail", **options), abort=slot.entry("abort", retries=2))
    mended, hopeless = schedule("fail", {"times": 2}), schedule("fail", {"n": 1})
    aborted = schedule("abort")

    assert wait_for_status(mended, "succeeded").error == ""
    assert history(mended) == [(1, "failed"), (2, "failed")]
    assert wait_for_status(hopeless, "failed").attempt == ledger.count("start", hopeless) == 3
    assert wait_for_status(aborted, "failed").attempt == 1
    assert "No such customer" in aborted.error
    follow_up = wait_for_status(Job.objects.get(method="fail:failure"), "succeeded")
    assert follow_up.params == {"n": 1, "originalJobId": hopeless.pk}
    assert follow_up.result == {"id": hopeless.pk, "status": "failed"}


def test_backoff_may_query_or_raise_at_any_attempt(slot):
    slot.serve(
        querying=slot.entry("fail", retries=1, backoff=f"{UNRULY}.backoff_from_the_database"),
        raising=slot.entry("fail", retries=20_000, backoff=f"{UNRULY}.broken_backoff"),
    )
    querying, raising = schedule("querying"), schedule("raising", delay="1h")
    Job.objects.filter(pk=raising.pk).update(attempt=9_999)
    raising.reschedule()

    for job in (querying, raising):
        wait_until(job.history.exists)
        wait = wait_for_status(job, "scheduled").run_at - timezone.now()
        assert timedelta(minutes=58) < wait <= timedelta(hours=1)
    assert history(raising) == [(10_000, "failed")]


def test_snooze_is_not_counted_and_a_wrong_one_fails_the_job(slot, ledger):
    slot.serve(snooze=slot.entry("snooze"), odd=slot.entry("odd_snooze"))
    job = schedule("snooze", {"times": 2, "delay": "100ms"})
    bare, unfit = schedule("odd", {"delay": 5}), schedule("odd", {"delay": "1s", "kind": "nan"})

    assert wait_for_status(job, "succeeded").params["times"] == 0
    assert (job.attempt, history(job)) == (1, [])
    first, _, third = ledger.entries("start", job)
    assert third.time - first.time >= 0.2
    assert "5s" in wait_for_status(bare, "failed").error
    assert "InvalidParams" in wait_for_status(unfit, "failed").error


def test_unwritable_outcomes_are_recorded_escaped_and_cut(slot, ledger):
    slot.serve(result=slot.entry("odd_result", retries=1), error=slot.entry("odd_error"))
    kinds = ["nan", "object", "nul", "surrogate", "huge"]
    results = [schedule("result", {"kind": kind}) for kind in kinds]
    errors = {kind: schedule("error", {"kind": kind}) for kind in kinds[2:]}
    plain = schedule("result", {"kind": "snowman"})

    for job in results:
        assert wait_for_status(job, "succeeded").result is None
        assert job.error.startswith("The result was not stored")
        assert ledger.count("start", job) == 1
    assert wait_for_status(plain, "succeeded").result == "\N{SNOWMAN}"
    assert wait_for_status(errors["nul"], "failed").error.endswith(r"a\x00b")
    assert wait_for_status(errors["surrogate"], "failed").error.endswith(r"\ud800")
    assert len(wait_for_status(errors["huge"], "failed").error) < 100_000


def test_timeout_interrupts_the_handler_and_adds_one_follow_up(slot, ledger):
    options = {"timeout": "300ms", "retries": 1, "backoff": "0s", "handle_failure": ECHO}
    slot.serve(hung=slot.entry("dawdle", handle_timeout=REPORT_ORIGINAL, **options))
    job = wait_for_status(schedule("hung", {"n": 1}), "timed-out")

    assert "longer than 300ms" in job.error
    assert history(job) == [(1, "timed-out"), (2, "timed-out")]
    assert Note.objects.filter(job_id=job.pk).count() == 2
    assert ledger.peak(job=job) == 1
    follow_up = wait_for_status(job.follow_ups.get(), "succeeded")
    assert follow_up.method == "hung:timeout"
    assert follow_up.params == {"n": 1, "originalJobId": job.pk}
    assert follow_up.result == {"id": job.pk, "status": "timed-out"}
    assert len({entry.pid for entry in ledger.entries("start")}) == 1


def test_follow_up_has_no_retry_and_no_follow_up(slot):
    failing = slot.entry("fail")["handle"]
    slot.serve(fail=slot.entry("fail", retries=1, backoff="0s", handle_failure=failing))
    job = wait_for_status(schedule("fail"), "failed")

    follow_up = wait_for_status(job.follow_ups.get(), "failed")

    assert follow_up.attempt == 1
    assert not follow_up.follow_ups.exists()


def test_handler_that_returns_after_its_timeout_has_still_timed_out(slot):
    slot.serve(late=slot.entry("ignore_the_stop", timeout="1h"))

    assert wait_for_status(schedule("late", timeout="200ms"), "timed-out").result is None


def test_timeout_ends_a_query_and_spares_those_of_the_finally_block(slot, ledger):
    handlers = {"query": slot.entry("query_then_clean_up", timeout="500ms")}
    if "task" not in slot.kind:
        handlers["idle"] = slot.entry("clean_up_slowly", timeout="500ms")
    slot.serve(**handlers)

    for method in handlers:
        job = wait_for_status(schedule(method), "timed-out")
        assert "killed" not in job.error
        assert Note.objects.filter(job_id=job.pk).exists(), job.error


def test_cancel_stops_a_running_job_with_no_retry_or_follow_up(slot, ledger):
    slot.serve(hung=slot.entry("dawdle", retries=3, handle_timeout=ECHO, handle_failure=ECHO))
    job = schedule("hung")
    ledger.wait("start", job)

    job.cancel()

    assert wait_for_status(job, "cancelled").attempt == 1
    assert ledger.count("end", job) == 1
    assert not job.follow_ups.exists()


@pytest.mark.parametrize(
    ("names", "status", "attempts"),
    [
        (["abort"], "failed", 1),
        (["bug", "abort", "snooze"], "failed", 1),
        (["snooze", "snooze"], "scheduled", 0),
        (["snooze", "bug"], "failed", 2),
    ],
    ids=str,
)
def test_abort_and_snooze_work_inside_a_task_group(db, settings, names, status, attempts):
    settings.JOB_HANDLERS = {"group": entry("raise_in_a_group", retries=1, backoff="0s")}
    schedule("group", {"names": names})
    [job] = run_jobs(raise_errors=False)
    assert (job.status, job.attempt) == (status, attempts)
