"""Every batched loop gets through all its rows and then stops, however many batches they fill."""

from collections import Counter
from datetime import timedelta

import pytest

from task_coordinator import every, schedule, schedule_many
from task_coordinator.db import batching, compat
from task_coordinator.models import IntervalLock, Job
from task_coordinator.store.schedules import ticks
from task_coordinator.store.waiting import promoter

from .driver import DB, ids, statuses


@pytest.fixture(params=["one past a batch", "20 batches"])
def crowd(request, small_batches):
    count = small_batches + 1 if request.param == "one past a batch" else 20 * small_batches
    return [{"n": n} for n in range(count)]


def assert_promoter_is_idle():
    assert promoter.look(DB).seconds_until_work > 0


def test_cancelling_a_job_with_one_dependant_more_than_a_real_batch_cancels_all(driver):
    parent = schedule("echo")
    children = schedule_many("echo", [{}] * (batching.ROWS + 1), after=parent)
    driver.promote()

    parent.cancel()
    driver.promote()

    assert set(statuses(*children)) == {"cancelled"}
    assert_promoter_is_idle()


@pytest.mark.parametrize(
    ("end", "needy_status"),
    [
        ("succeeded", "ready"),
        ("failed", "blocked"),
        ("timed-out", "blocked"),
        ("cancelled", "cancelled"),
        ("deleted", "cancelled"),
    ],
)
def test_end_of_a_parent_reaches_every_dependant(driver, crowd, end, needy_status):
    parent = schedule("echo")
    needy = schedule_many("echo", crowd, after=parent)
    tolerant = schedule_many("echo", crowd, after_finished=parent)
    driver.promote()

    if end == "deleted":
        parent.delete()
    else:
        driver.end(driver.claim(), end)
    driver.promote()

    assert set(statuses(*needy)) == {needy_status}
    assert set(statuses(*tolerant)) == {"ready"}
    assert_promoter_is_idle()


@pytest.mark.parametrize("end", ["failed", "cancelled"])
def test_retry_of_a_parent_and_its_dependants_runs_them_all(driver, crowd, end):
    parent = schedule("echo")
    children = schedule_many("echo", crowd, after=parent)
    driver.run(kind=end)

    Job.objects.all().retry()

    assert [driver.run(), driver.run()] == [[parent.pk], ids(children)]
    assert_promoter_is_idle()


def test_job_waits_for_the_last_of_its_parents(driver, crowd):
    child = schedule("echo", after=schedule_many("echo", crowd))
    driver.end(driver.claim(most=len(crowd) - 1))
    driver.promote()
    assert statuses(child) == ["blocked"]
    driver.run()
    assert driver.run() == [child.pk]


def test_all_jobs_come_due_or_expire(driver, crowd):
    due = schedule_many("echo", crowd, delay="1h")
    expiring = schedule_many("echo", crowd, expires="1h")
    driver.skip(hours=2)
    assert driver.run() == ids(due)
    assert set(statuses(*expiring)) == {"cancelled"}
    assert_promoter_is_idle()


def test_every_serial_key_passes_its_turn_on(driver, crowd):
    rounds = [schedule_many("echo", crowd, serial_key=lambda p: p["n"]) for _ in range(2)]
    assert [driver.run(), driver.run()] == [*map(ids, rounds)]
    assert_promoter_is_idle()


def test_one_line_is_served_in_order(driver, crowd):
    jobs = schedule_many("echo", crowd, serial_key="k")
    assert [driver.run() for _ in jobs] == [[job.pk] for job in jobs]


@pytest.mark.parametrize("key", ["idempotency_key", "dedupe_key"])
def test_every_key_finds_its_job(db, crowd, key):
    first, second = (schedule_many("echo", crowd, **{key: lambda p: p["n"]}) for _ in range(2))
    assert ids(first) == ids(second) == ids(Job.objects.order_by("id"))


def test_querysets_reach_every_job(driver, crowd):
    schedule_many("echo", crowd)
    jobs = Job.objects.all()
    later = driver.now() + timedelta(hours=1)
    counts = [jobs.reschedule(later), jobs.cancel(), jobs.retry(), jobs.delete()[0]]
    assert counts == [len(crowd)] * 4


def test_every_old_job_is_pruned(driver, crowd):
    schedule_many("echo", crowd)
    driver.run()
    driver.skip(days=15)
    sizes = driver.prune()
    assert sum(sizes) == len(crowd) and max(sizes) <= batching.ROWS


def test_every_schedule_ticks_once(driver, crowd):
    for params in crowd:
        every(f"schedule {params['n']}", "echo", interval="1h")
    driver.skip(hours=1)
    now = driver.now()
    while ticks.tick(DB, now, set()):
        pass
    runs = Counter(Job.objects.values_list("interval_lock", flat=True))
    assert runs == Counter(ids(IntervalLock.objects.all()))


def test_one_sweep_finds_every_dependant_of_a_parent_that_was_deleted_in_sql(driver, crowd):
    parent = schedule("echo")
    children = schedule_many("echo", crowd, after=parent)
    driver.promote()
    compat.erase(Job.objects.filter(pk=parent.pk))

    driver.sweep()
    driver.promote()

    assert set(statuses(*children)) == {"cancelled"}
