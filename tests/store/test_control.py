from datetime import datetime, timedelta

import pytest
from django.db import connection
from django.db.models import ProtectedError, Window
from django.db.models.functions import RowNumber
from django.db.models.signals import pre_delete
from django.test.utils import CaptureQueriesContext

from task_coordinator import schedule, signals
from task_coordinator.exceptions import InvalidTransition, InvalidValue
from task_coordinator.models import Attempt, Job
from task_coordinator.store.attempts import progress
from task_coordinator.values.statuses import Status
from tests.support import handler, holds_for, wait_until
from tests.support.factories import IntervalLockFactory, JobFactory

from .driver import ALLOWED, DB, is_anyone_waiting_for_a_lock, statuses


@pytest.mark.parametrize("action", ALLOWED)
def test_call_that_the_status_forbids_raises_and_changes_nothing(db, action):
    for status in set(Status.values) - set(ALLOWED[action]):
        job = JobFactory(status=status)
        before = list(Job.objects.values())
        with pytest.raises(InvalidTransition, match=f"Job {job.pk} is {status}, and cannot be"):
            getattr(job, action)()
        assert list(Job.objects.values()) == before


@pytest.mark.parametrize("action", ALLOWED)
def test_queryset_passes_over_forbidden_jobs_and_counts_the_others(db, action):
    for status in Status.values:
        JobFactory(status=status)
    spared = list(Job.objects.exclude(status__in=ALLOWED[action]).values())
    count = getattr(Job.objects.all(), action)()
    assert (count[0] if action == "delete" else count) == len(ALLOWED[action])
    assert all(row in Job.objects.values() for row in spared)


@pytest.mark.parametrize("action", ALLOWED)
def test_call_on_a_job_that_is_gone_says_so(db, action):
    job = schedule("echo")
    Job.objects.all().delete()
    with pytest.raises(InvalidTransition, match="no longer exists"):
        getattr(job, action)()


def test_cancelled_job_never_runs_and_is_announced_once(driver, django_capture_on_commit_callbacks):
    job, heard = schedule("echo"), []

    def hear(job, **_):
        heard.append((job.pk, job.status))

    signals.job_finished.connect(hear)
    try:
        with django_capture_on_commit_callbacks(execute=True):
            job.cancel()
            assert driver.run() == []
    finally:
        signals.job_finished.disconnect(hear)
    assert heard == [(job.pk, "cancelled")]
    assert job.finished_at


@pytest.mark.parametrize("kind", ["failed", "timed-out", "snoozed", "unstarted"])
def test_running_job_that_is_cancelled_does_not_come_back(driver, kind):
    job = schedule("echo")
    claims = driver.claim()
    job.cancel()
    assert job.status == "running"
    driver.end(claims, kind, delay=timedelta(0))
    assert statuses(job) == ["cancelled"]


def test_retry_gives_one_more_attempt_and_keeps_the_history(driver, settings):
    settings.JOB_HANDLERS = {"echo": handler("echo", retries=5, expires="1min")}
    job = schedule("echo")
    driver.run(kind="failed", error="First")
    driver.skip(hours=1)
    job.retry()
    assert (job.status, job.finished_at) == ("ready", None)
    [claim] = driver.claim()
    assert (claim.attempt, claim.may_retry) == (2, False)
    assert [attempt.error for attempt in job.history.all()] == ["First"]


def test_late_outcome_of_the_attempt_before_a_retry_changes_nothing(driver):
    job = schedule("echo")
    claims = driver.claim()
    driver.end(claims, "timed-out")
    job.retry()
    driver.claim()
    assert driver.end(claims).lost == claims
    assert statuses(job) == ["running"]


def test_retry_never_makes_a_second_unfinished_run_of_a_schedule(driver):
    lock, now = IntervalLockFactory(), driver.now()
    older, newer = (
        JobFactory(status="failed", interval_lock=lock, tick=now + timedelta(minutes=n))
        for n in range(2)
    )
    assert Job.objects.all().retry() == 1
    with pytest.raises(InvalidTransition, match="no unfinished run"):
        older.retry()
    assert statuses(older, newer) == ["failed", "ready"]


def test_reschedule_moves_a_job_both_ways_with_its_expiry(driver):
    job = schedule("echo", expires="1min")
    later = driver.now() + timedelta(hours=1)
    job.reschedule(later)
    assert (job.status, job.run_at) == ("scheduled", later)
    driver.skip(minutes=30)
    assert driver.run() == []
    job.reschedule(driver.now())
    assert (job.status, job.expires_at - job.run_at) == ("ready", timedelta(minutes=1))


@pytest.mark.parametrize("run_at", [datetime(2030, 1, 1), "tomorrow", timedelta(1)])
def test_reschedule_refuses_what_is_not_an_instant(db, run_at):
    with pytest.raises(InvalidValue, match="run_at"):
        schedule("echo").reschedule(run_at)


def test_wait_returns_the_ended_job_or_says_why_it_has_not_ended(driver):
    job = schedule("echo")
    with pytest.raises(TimeoutError, match=r"still ready.*open transaction"):
        job.wait("20ms")
    driver.run(kind="failed")
    assert job.wait("1s") is job
    assert job.status == "failed"


def test_wait_asks_after_the_processor(transactional_db):
    with pytest.raises(TimeoutError, match="runprocessor"):
        schedule("echo").wait("0s")


def test_progress_is_saved_only_for_the_attempt_that_holds_the_claim(driver):
    job = schedule("echo")
    [claim] = driver.claim()
    reports = driver.claimant.context.progress
    claim.job.set_progress(1, 4, "Row\0")
    progress.save(DB, reports)
    driver.end([claim], "failed")
    job.retry()
    claim.job.set_progress(2, 4)
    progress.save(DB, reports)
    job.refresh_from_db()
    assert (job.progress["done"], job.progress["total"]) == (1, 4)
    assert job.progress["message"].startswith("Row")


def test_progress_needs_a_handler_and_numbers(driver):
    with pytest.raises(InvalidTransition, match="handler"):
        schedule("echo").set_progress(1, 2)
    [claim] = driver.claim()
    for done in (-1, float("nan"), "3", None):
        with pytest.raises(InvalidValue, match="done must be a number"):
            claim.job.set_progress(done, 2)


def test_stale_copy_cannot_be_saved(driver):
    job = schedule("echo")
    driver.run()
    with pytest.raises(InvalidTransition, match="cannot be saved"):
        job.save()


def test_delete_takes_the_history_and_leaves_the_follow_up(driver, settings):
    entry = handler("echo")
    settings.JOB_HANDLERS = {"echo": {**entry, "handle_failure": entry["handle"]}}
    schedule("echo")
    driver.run(kind="failed")
    jobs = Job.objects.filter(method="echo")
    assert len(jobs) == 1
    assert jobs.delete() == (1, {"task_coordinator.Job": 1})
    assert not jobs
    assert not Attempt.objects.exists()
    assert Job.objects.get().original is None


def test_refused_delete_changes_nothing_and_leaves_the_transaction_usable(driver):
    def protect(instance, **_):
        raise ProtectedError("It is needed.", {instance})

    parent = schedule("echo")
    child = schedule("echo", after=parent)
    pre_delete.connect(protect, Job)
    try:
        with pytest.raises(ProtectedError):
            child.delete()
    finally:
        pre_delete.disconnect(protect, Job)
    assert list(child.dependencies) == [parent]


@pytest.mark.sqlite
def test_call_in_a_deferred_transaction_waits_for_another_writer(callers):
    job = schedule("echo")
    writer, caller = callers(), callers()
    writer.do(schedule, "echo")
    cancelling = caller.start(job.cancel)
    holds_for(lambda: not cancelling.done(), 0.2)
    writer.end(commit=True)
    cancelling.result(30)
    assert job.status == "cancelled"


@pytest.mark.postgres
@pytest.mark.parametrize("shape", ["filtered", "sliced", "combined"])
def test_queryset_passes_over_a_job_that_is_claimed_while_it_waits_for_the_lock(
    background, callers, shape
):
    claimed, waiting = schedule("echo"), schedule("echo")
    ready = Job.objects.filter(status="ready")
    jobs = {"filtered": ready, "sliced": ready.order_by("id")[:2], "combined": ready.union(ready)}
    claimer = callers()
    claimer.do(background.request, "echo")
    canceller = callers()
    cancelling = canceller.start(jobs[shape].cancel)
    wait_until(is_anyone_waiting_for_a_lock)

    claimer.end(commit=True)

    assert cancelling.result(30) == 1
    canceller.end(commit=True)
    assert statuses(claimed, waiting) == ["running", "cancelled"]
    assert not Job.objects.get(pk=claimed.pk).cancel_requested


@pytest.mark.postgres
@pytest.mark.parametrize("action", ["cancel", "reschedule", "delete"])
def test_queryset_passes_over_a_job_whose_params_change_meanwhile(callers, action):
    schedule("echo", {"n": 1}, dedupe_key="k", delay="1h")
    merger, actor = callers(), callers()
    job = merger.do(schedule, "echo", {"n": 2}, dedupe_key="k", delay="1h")
    acting = actor.start(getattr(Job.objects.filter(params__n=1), action))
    wait_until(is_anyone_waiting_for_a_lock)

    merger.end(commit=True)

    assert acting.result(30) in (0, (0, {}))
    actor.end(commit=True)
    assert statuses(job) == ["scheduled"]


@pytest.mark.postgres
def test_deleting_paused_schedules_passes_over_one_that_is_resumed_meanwhile(callers):
    paused = IntervalLockFactory(paused=True)
    resumer, deleter = callers(), callers()
    resumer.do(paused.resume)
    deleting = deleter.start(type(paused).objects.filter(paused=True).delete)
    wait_until(is_anyone_waiting_for_a_lock)
    resumer.end(commit=True)
    assert deleting.result(30) == (0, {})


def test_queryset_with_a_window_filter_reaches_all_its_jobs(db, small_batches):
    first, *_ = [schedule("echo") for _ in range(8)]
    numbered = Job.objects.annotate(n=Window(RowNumber(), partition_by="method", order_by="id"))
    assert numbered.filter(n__gt=1).cancel() == 7
    assert statuses(first) == ["ready"]


def test_list_of_ids_is_not_sent_again_for_each_batch(db, small_batches):
    ids = [schedule("echo").pk for _ in range(12)]
    with CaptureQueriesContext(connection) as queries:
        assert Job.objects.filter(pk__in=[*ids, 987654321], status="ready").cancel() == 12
    assert sum("987654321" in query["sql"] for query in queries) == 1
