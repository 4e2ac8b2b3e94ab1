from datetime import timedelta
from functools import partial

import pytest
from django.db import IntegrityError, transaction

from task_coordinator import schedule, schedule_many
from task_coordinator.exceptions import InvalidValue
from task_coordinator.models import Job
from tests.support import concurrently, handler, wait_until
from tests.support.factories import JobFactory

from .driver import ids, is_anyone_waiting_for_a_lock, statuses

KEYS = ["idempotency_key", "dedupe_key"]


@pytest.mark.parametrize("kind", ["succeeded", "failed", "timed-out", "cancelled"])
def test_idempotency_key_returns_its_job_unchanged_until_it_is_pruned(driver, settings, kind):
    settings.TASK_COORDINATOR = {"RETENTION": {kind: "1h"}}
    first = schedule("echo", {"n": 1}, idempotency_key="k")
    again = partial(schedule, "echo", {"n": 2}, idempotency_key="k", delay="1h", priority=9)
    assert (again().pk, again().params, again().priority) == (first.pk, {"n": 1}, 0)
    driver.run(kind=kind)
    assert (again().pk, again().status) == (first.pk, kind)
    driver.skip(hours=2)
    driver.prune()
    assert again().pk != first.pk


@pytest.mark.parametrize("key", KEYS)
def test_key_belongs_to_its_method(db, settings, key):
    settings.JOB_HANDLERS = {"a": handler("echo"), "b": handler("echo")}
    assert schedule("a", **{key: "k"}).pk != schedule("b", **{key: "k"}).pk


def test_idempotent_repeat_gains_no_dependencies(driver):
    first = schedule("echo", idempotency_key="k")
    schedule("echo", idempotency_key="k", after=schedule("echo", delay="1h"))
    assert driver.run() == [first.pk]
    assert not first.dependencies


def test_dedupe_key_gives_the_new_params_and_the_earlier_time(driver):
    first = schedule("echo", {"n": 1}, dedupe_key="k", delay="1h")
    later = schedule("echo", {"n": 2}, dedupe_key="k", delay="2h")
    assert (later.pk, later.params, later.run_at) == (first.pk, {"n": 2}, first.run_at)
    sooner = schedule("echo", {"n": 3}, dedupe_key="k")
    assert (sooner.pk, sooner.status) == (first.pk, "ready")
    assert [claim.job.params for claim in driver.claim()] == [{"n": 3}]


def test_dedupe_key_is_free_once_its_job_is_claimed_or_cancelled(driver):
    claimed = schedule("echo", dedupe_key="k")
    driver.claim()
    cancelled = schedule("echo", dedupe_key="k")
    cancelled.cancel()
    assert len({claimed.pk, cancelled.pk, schedule("echo", dedupe_key="k").pk}) == 3


@pytest.mark.parametrize("kind", ["failed", "snoozed", "unstarted", "retried"])
def test_job_that_comes_back_does_not_collide_with_its_waiting_twin(driver, kind):
    first = schedule("echo", {"n": 1}, dedupe_key="k")
    claims = driver.claim()
    twin = schedule("echo", {"n": 2}, dedupe_key="k")
    if kind == "retried":
        driver.end(claims, "failed")
        first.retry()
    else:
        driver.end(claims, kind, delay=timedelta(0))
    assert schedule("echo", {"n": 3}, dedupe_key="k").pk == twin.pk
    assert sorted(claim.job.params["n"] for claim in driver.claim()) == [1, 3]


def test_new_params_do_not_go_down_with_an_expired_twin(driver):
    stale = schedule("echo", dedupe_key="k", expires="1min")
    driver.skip(minutes=2)
    fresh = schedule("echo", dedupe_key="k", expires="1min")
    assert driver.run() == [fresh.pk]
    assert statuses(stale) == ["cancelled"]


@pytest.mark.parametrize(("key", "winner"), [("idempotency_key", 0), ("dedupe_key", 3)])
def test_many_jobs_share_keys_among_themselves_and_with_stored_ones(db, key, winner):
    stored = schedule("echo", {"k": "old"}, **{key: "old"})
    params = [{"k": k, "n": n} for n, k in enumerate(["z", "old", None, "z", None, "a"])]
    jobs = schedule_many("echo", iter(params), **{key: lambda params: params["k"]})
    assert jobs[0].pk == jobs[3].pk
    assert jobs[1].pk == stored.pk
    assert jobs[0].params == jobs[3].params == params[winner]
    assert {job.pk: job.params for job in jobs} == dict(Job.objects.values_list("pk", "params"))
    assert Job.objects.count() == 5


@pytest.mark.parametrize("key", KEYS)
def test_keys_hold_across_batches(db, key):
    params = [{"n": n} for n in range(1200)]
    add = partial(schedule_many, "echo", params, **{key: lambda params: params["n"]})
    assert ids(add()) == ids(add())
    assert Job.objects.count() == 1200


@pytest.mark.postgres
def test_ids_that_are_taken_raise_and_do_not_hang(db):
    taken = schedule("echo").pk + 1
    JobFactory(id=taken)
    JobFactory(id=taken + 1)
    with pytest.raises(IntegrityError, match="pkey"), transaction.atomic():
        schedule_many("echo", [{"k": 1}, {"k": 2}], idempotency_key=lambda params: params["k"])


@pytest.mark.postgres
@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("commits", [True, False])
def test_two_transactions_with_one_key_make_one_job(callers, key, commits):
    first, second = callers(), callers()
    original = first.do(schedule, "echo", **{key: "k"})
    waiting = second.start(schedule, "echo", **{key: "k"})
    wait_until(is_anyone_waiting_for_a_lock)
    first.end(commits)
    job = waiting.result(30)
    second.end(commit=True)
    assert ids(Job.objects.all()) == [job.pk]
    assert (job.pk == original.pk) is commits


@pytest.mark.parametrize("key", KEYS)
def test_racing_callers_agree_on_one_job_a_key_in_whatever_order(transactional_db, key):
    def add(step):
        params = [{"n": n} for n in range(40)][::step]
        jobs = schedule_many("echo", params, **{key: lambda params: params["n"]})
        return ids(jobs[::step])

    results = concurrently(*(partial(add, step) for step in [1, -1] * 3))
    assert results == [results[0]] * 6
    assert Job.objects.count() == 40


@pytest.mark.postgres
def test_twin_that_is_claimed_during_the_call_leaves_a_new_job(background, callers):
    twin = schedule("echo", {"n": 1}, dedupe_key="k")
    claimer, adder = callers(), callers()
    claimer.do(Job.objects.select_for_update().get)
    waiting = adder.start(schedule, "echo", {"n": 2}, dedupe_key="k")
    wait_until(is_anyone_waiting_for_a_lock)
    [claim] = claimer.do(background.claim)
    claimer.end(commit=True)
    assert waiting.result(30).pk != twin.pk
    adder.end(commit=True)
    assert [claim.job.params, background.claim()[0].job.params] == [{"n": 1}, {"n": 2}]


def test_repeated_call_finds_its_job_though_the_parent_is_gone(db):
    parent = JobFactory(status="succeeded")
    first = schedule("echo", idempotency_key="k", after=parent)
    parent.delete()

    assert schedule("echo", idempotency_key="k", after=parent.pk) == first
    with pytest.raises(InvalidValue, match="no job"):
        schedule("echo", idempotency_key="other", after=parent.pk)
