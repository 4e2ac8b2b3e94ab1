from datetime import timedelta

import pytest
from django.db.models import Count, F

from task_coordinator import schedule, schedule_many
from task_coordinator.db import batching
from task_coordinator.exceptions import InvalidValue
from task_coordinator.models import Dependency, Job

from .driver import ids, statuses

ENDS = ["succeeded", "failed", "timed-out", "cancelled"]


def test_chain_runs_in_order(driver):
    chain = [schedule("echo")]
    for _ in range(3):
        chain.append(schedule("echo", after=chain[-1]))
    assert [job.status for job in chain] == ["ready", "blocked", "blocked", "blocked"]
    assert [driver.run() for _ in chain] == [[job.pk] for job in chain]


@pytest.mark.parametrize("given", [list, ids, iter, lambda _: Job.objects.all()])
def test_parents_may_be_jobs_ids_or_a_queryset(driver, given):
    parents = schedule_many("echo", [{}] * 2)
    child = schedule("echo", after=given(parents))
    assert list(child.dependencies) == parents
    driver.end(driver.claim(most=1))
    assert driver.run() == [parents[1].pk]
    assert driver.run() == [child.pk]


def test_fan_out_and_fan_in_wider_than_a_batch(driver):
    root = schedule("echo")
    middle = schedule_many("echo", [{}] * (batching.ROWS + 5), after=root)
    last = schedule("echo", after=middle)
    assert driver.run() == [root.pk]
    assert driver.run() + driver.run() == ids(middle)
    assert driver.run() == [last.pk]


def test_no_parents_or_met_needs_block_nothing(driver):
    parent = schedule("echo")
    driver.run()
    assert schedule("echo", after=[]).status == schedule("echo", after=parent).status == "ready"


def test_dependant_still_waits_for_its_own_time(driver):
    child = schedule("echo", after=schedule("echo"), delay="1h")
    driver.run()
    assert statuses(child) == ["scheduled"]


def test_rescheduling_does_not_unblock(driver):
    child = schedule("echo", after=schedule("echo", delay="1h"))
    child.reschedule()
    assert (child.status, driver.run()) == ("blocked", [])


@pytest.mark.parametrize("kind", ["failed", "timed-out"])
def test_failed_parent_blocks_until_it_is_retried(driver, kind):
    parent = schedule("echo")
    early = schedule("echo", after=parent)
    driver.run(kind=kind)
    late = schedule("echo", after=parent)
    assert driver.run() == []
    parent.retry()
    assert [driver.run(), driver.run()] == [[parent.pk], [early.pk, late.pk]]


@pytest.mark.parametrize("is_checked", [True, False])
@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_cancelled_or_deleted_parent_cancels_all_that_follows(driver, action, is_checked):
    parent = schedule("echo")
    child = schedule("echo", after=[parent, schedule("echo")])
    grandchild = schedule("echo", after=child)
    undertaker = schedule("echo", after_finished=[parent, grandchild])
    if is_checked:
        driver.promote()
    getattr(parent, action)()
    driver.promote()
    assert statuses(child, grandchild, undertaker) == ["cancelled", "cancelled", "ready"]
    assert f"job {parent.pk}" in Job.objects.get(pk=child.pk).error


def test_cancelled_chain_can_be_retried_as_a_whole(driver):
    parent = schedule("echo")
    child = schedule("echo", after=parent)
    parent.cancel()
    driver.promote()
    assert Job.objects.all().retry() == 2
    assert [driver.run(), driver.run()] == [[parent.pk], [child.pk]]


def test_parent_deleted_after_its_success_still_counts(driver):
    parent = schedule("echo")
    child = schedule("echo", after=parent)
    driver.end(driver.claim())
    parent.delete()
    assert driver.run() == [child.pk]


@pytest.mark.parametrize("kind", ENDS)
def test_after_finished_takes_any_end_but_no_mere_attempt(driver, kind):
    child = schedule("echo", after_finished=schedule("echo"))
    driver.run(kind="failed", delay=timedelta(0))
    assert statuses(child) == ["blocked"]
    driver.run(kind=kind)
    [claim] = driver.claim()
    assert [parent.status for parent in claim.job.dependencies] == [kind]


def test_after_finished_waits_again_for_a_parent_that_is_retried(driver):
    first, second = schedule("echo"), schedule("echo", delay="1h")
    child = schedule("echo", after_finished=[first, second])
    driver.run(kind="failed")
    first.retry()
    second.cancel()
    assert [driver.run(), driver.run()] == [[first.pk], [child.pk]]


def test_after_wins_when_a_parent_is_named_twice(driver):
    parent = schedule("echo")
    child = schedule("echo", after=parent, after_finished=parent)
    driver.run(kind="failed")
    assert (statuses(child), child.dependencies.count()) == (["blocked"], 1)


@pytest.mark.parametrize("after", [10**9, "7", [None], Job(method="echo"), True])
def test_bad_parent_is_refused_and_leaves_the_transaction_usable(db, after):
    with pytest.raises(InvalidValue, match="job"):
        schedule("echo", after=after)
    assert not Job.objects.exists()


def test_deleted_dependant_leaves_nothing_behind(driver):
    schedule("echo", after=schedule("echo")).delete()
    assert not Dependency.objects.exists()


def test_queryset_of_ids_is_read_as_the_ids_that_it_lists(driver):
    original = schedule("echo")
    follow_up = Job.objects.create(method="echo", original=original)
    originals = Job.objects.filter(pk=follow_up.pk).values_list("original_id", flat=True)
    assert list(schedule("echo", after=originals).dependencies) == [original]


def test_dependencies_can_be_counted_by_status_and_are_listed_oldest_first(driver):
    parents = schedule_many("echo", [{}] * 5)
    child = schedule("echo", after=parents[::-1])
    driver.end(driver.claim(most=2))

    counts = child.dependencies.values_list("status").annotate(Count("pk"))

    assert dict(counts) == {"succeeded": 2, "ready": 3}
    assert len(child.dependencies.values("status").distinct()) == 2
    assert len(child.dependencies.distinct().values_list("status")) == 2
    assert list(child.dependencies) == list(child.dependencies.annotate(n=F("id"))) == parents
