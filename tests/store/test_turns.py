from datetime import timedelta

import pytest

from task_coordinator import schedule, schedule_many
from task_coordinator.db import batching
from task_coordinator.models import Job
from tests.support import handler

from .driver import ids, statuses


def line(count, key="k", **keywords):
    return schedule_many("echo", [{}] * count, serial_key=key, **keywords)


def test_jobs_of_a_key_go_singly_by_due_time_then_id_whatever_their_priority(driver):
    now = driver.now()
    third = schedule("echo", {}, now, serial_key="k", priority=100)
    first, second = line(2, run_at=now - timedelta(seconds=1), priority=-100)
    assert [driver.run() for _ in range(4)] == [[first.pk], [second.pk], [third.pk], []]


def test_key_spans_methods_and_holds_up_no_other_key(driver, settings):
    settings.JOB_HANDLERS = {"echo": handler("echo"), "other": handler("echo")}
    first = schedule("other", serial_key="k")
    [second], [free] = line(1), line(1, "free")
    assert driver.run() == [free.pk]
    assert driver.run("other") == [first.pk]
    assert driver.run() == [second.pk]


def test_key_may_be_a_function_of_the_params(driver):
    keys = ["a", "a", None, None, 7]
    jobs = schedule_many("echo", [{"k": k} for k in keys], serial_key=lambda params: params["k"])
    assert driver.run() == ids([jobs[0], *jobs[2:]])
    assert driver.run() == [jobs[1].pk]


def test_job_that_is_not_due_or_waits_for_others_is_not_in_line(driver):
    [later] = line(1, delay="1h")
    [dependant] = line(1, after=later)
    [due] = line(1)
    assert driver.run() == [due.pk]
    driver.skip(hours=1)
    assert [driver.run(), driver.run()] == [[later.pk], [dependant.pk]]


@pytest.mark.parametrize("kind", ["failed", "timed-out", "snoozed"])
def test_job_that_will_run_again_keeps_its_turn(driver, kind):
    first, second = line(2)
    driver.run(kind=kind, delay=timedelta(hours=1))
    first.reschedule(driver.now() + timedelta(hours=2))
    assert driver.run() == []
    driver.skip(hours=2)
    assert [driver.run(), driver.run()] == [[first.pk], [second.pk]]


@pytest.mark.parametrize("kind", ["succeeded", "failed", "timed-out", "cancelled"])
def test_any_final_status_frees_the_key(driver, kind):
    _, second = line(2)
    driver.run(kind=kind)
    assert statuses(second) == ["ready"]


@pytest.mark.parametrize("is_reviewed", [True, False])
@pytest.mark.parametrize("action", ["cancel", "delete", "reschedule"])
def test_line_moves_on_when_its_first_job_is_taken_away(driver, action, is_reviewed):
    first, second, _ = line(3)
    if is_reviewed:
        driver.promote()
    getattr(first, action)()
    assert driver.run() == [second.pk]


def test_line_moves_on_when_its_first_job_expires(driver):
    line(1, expires="1min")
    [second] = line(1)
    driver.promote()
    driver.skip(minutes=2)
    assert driver.run() == [second.pk]


def test_line_moves_on_when_an_ended_holder_is_pruned_before_any_review(driver):
    _, second = line(2)
    driver.end(driver.claim())
    driver.skip(days=15)
    assert sum(driver.prune()) == 1
    assert driver.run() == [second.pk]


def test_retried_job_joins_the_end_of_the_line(driver):
    first, second = line(2)
    driver.end(driver.claim(), "failed")
    first.retry()
    assert [driver.run(), driver.run()] == [[second.pk], [first.pk]]


def test_running_job_that_is_cancelled_keeps_the_key_until_it_has_ended(driver):
    first, second = line(2)
    claims = driver.claim()
    first.cancel()
    assert driver.claim() == []
    driver.end(claims, "cancelled")
    assert driver.run() == [second.pk]


def test_line_moves_on_when_more_than_a_batch_of_older_jobs_join_as_its_holder_ends(driver):
    crowd = line(batching.ROWS + 1, delay="1h")
    line(1)
    claims = driver.claim()
    driver.skip(hours=1)
    driver.end(claims)
    assert driver.run() == [crowd[0].pk]


def test_job_that_is_made_with_create_waits_for_its_time_and_its_turn(driver):
    later = Job.objects.create(method="echo", run_at=driver.now() + timedelta(hours=1))
    first, second = (Job.objects.create(method="echo", serial_key="k") for _ in range(2))
    assert [driver.run(), driver.run(), driver.run()] == [[first.pk], [second.pk], []]
    driver.skip(hours=1)
    assert driver.run() == [later.pk]
