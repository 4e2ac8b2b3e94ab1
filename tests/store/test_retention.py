import contextlib
import tracemalloc
from datetime import timedelta

import pytest
from django.apps import apps
from django.db import connection, models
from django.db.models.signals import post_delete

from task_coordinator import schedule, schedule_many
from task_coordinator.db import batching
from task_coordinator.models import Attempt, Dependency, IntervalLock, Job
from task_coordinator.store.jobs import retention
from task_coordinator.values.statuses import Status
from tests.support import handler
from tests.support.factories import IntervalLockFactory, JobFactory

from .driver import DB, Driver, ids, statuses


def history(driver, count, params=None):
    """Jobs that all succeeded at one instant, a month ago."""
    jobs = schedule_many("echo", [params] * count)
    ended = {"status": "succeeded", "finished_at": driver.now() - timedelta(days=30)}
    Job.objects.filter(pk__gte=jobs[0].pk).update(**ended)
    return ids(jobs)


def test_by_default_successes_and_cancellations_go_after_14_days(driver):
    for status in Status.values:
        JobFactory(status=status)
    driver.skip(days=13)
    assert sum(driver.prune()) == 0
    driver.skip(days=2)
    driver.prune()
    left = set(Job.objects.values_list("status", flat=True))
    assert left == set(Status.values) - {"succeeded", "cancelled"}


def test_retention_is_set_by_status_and_takes_a_jobs_details_too(driver, settings):
    settings.TASK_COORDINATOR = {"RETENTION": {"failed": "1h", "succeeded": None}}
    kept = schedule("echo")
    driver.run()
    schedule("echo", after=kept)
    driver.run(kind="failed")
    driver.skip(days=100)
    driver.prune()
    assert ids(Job.objects.all()) == [kept.pk]
    assert (Attempt.objects.count(), Dependency.objects.count()) == (0, 0)


def test_method_that_is_not_known_is_left_alone(driver):
    JobFactory(method="of the next release", status="succeeded")
    driver.skip(days=15)
    assert sum(driver.prune()) == 0


@pytest.mark.parametrize("keyword", ["after", "after_finished"])
def test_parent_stays_until_its_dependant_has_ended(driver, keyword):
    parent = schedule("echo")
    schedule("echo", **{keyword: parent})
    driver.run()
    claims = driver.claim()
    driver.skip(days=15)
    assert sum(driver.prune()) == 0
    driver.end(claims)
    driver.prune()
    assert statuses(parent) == [None]


def test_original_stays_until_its_follow_up_has_ended(driver, settings):
    entry = handler("echo")
    settings.JOB_HANDLERS = {"echo": {**entry, "handle_timeout": entry["handle"]}}
    settings.TASK_COORDINATOR = {"RETENTION": {"timed-out": "1h"}}
    schedule("echo")
    driver.run(kind="timed-out")
    driver.skip(hours=2)
    assert sum(driver.prune()) == 0
    driver.run("echo:timeout")
    assert sum(driver.prune()) == 1


def test_jobs_that_have_to_stay_do_not_shield_the_rest(driver):
    old = history(driver, 2500)
    needed = old[:1100] + old[1100::7]
    child = schedule("echo", after=needed)
    assert max(driver.prune()) <= batching.ROWS
    assert ids(Job.objects.order_by("id")) == [*needed, child.pk]


def test_schedule_keeps_its_last_1000_runs_however_they_ended(driver):
    lock, now = IntervalLockFactory(runs_kept=1100), driver.now()
    runs = Job.objects.bulk_create(
        JobFactory.build(status="failed", interval_lock=lock, tick=now + timedelta(seconds=n))
        for n in range(1100)
    )
    runs[0].retry()
    driver.prune()
    assert ids(Job.objects.order_by("id")) == ids([runs[0], *runs[100:]])
    assert IntervalLock.objects.get().runs_kept == 1001


def test_global_delete_receiver_sees_whole_jobs_in_flat_memory(driver):
    seen = []

    def audit(sender, instance, **_):
        seen.append((sender, instance.method, len(instance.params["text"])))

    count, size = 600, 50_000
    history(driver, count, {"text": "x" * size})
    post_delete.connect(audit)
    tracemalloc.start()
    try:
        driver.prune()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        post_delete.disconnect(audit)
    assert seen == [(Job, "echo", size)] * count
    assert peak < count * size / 3


@contextlib.contextmanager
def site_model(on_delete):
    class Receipt(models.Model):  # noqa: DJ008
        job = models.ForeignKey(Job, on_delete, null=True, related_name="+")

        class Meta:
            app_label = "testapp"

    with connection.schema_editor() as editor:
        editor.create_model(Receipt)
    try:
        yield Receipt
    finally:
        with connection.schema_editor() as editor:
            editor.delete_model(Receipt)
        del apps.all_models["testapp"]["receipt"]
        apps.clear_cache()


@pytest.mark.parametrize("action", ["CASCADE", "PROTECT", "RESTRICT", "DO_NOTHING", "SET_NULL"])
def test_sites_own_rows_are_never_deleted_and_never_stop_the_pruning(transactional_db, action):
    held, _ = history(Driver(), 2)
    with site_model(getattr(models, action)) as model:
        model.objects.create(job_id=held)
        list(retention.prune(DB))
        assert model.objects.count() == 1
    assert ids(Job.objects.all()) == ([] if action == "SET_NULL" else [held])
