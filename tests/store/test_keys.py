import threading
import time
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
from django.db import IntegrityError, connection, transaction

from task_coordinator import schedule, schedule_many
from task_coordinator.exceptions import InvalidValue
from task_coordinator.models import Job
from task_coordinator.store.jobs import keys
from tests.support import concurrently, handler, wait_until
from tests.support.factories import JobFactory

from .driver import ids, is_anyone_waiting_for_a_lock, statuses

KEYS = ["idempotency_key", "dedupe_key"]


@pytest.fixture
def patient(monkeypatch):
    """A dedupe key waits as long as a busy test machine needs. The event is set once one does."""
    is_waiting = threading.Event()

    def sleep(seconds):
        is_waiting.set()
        time.sleep(seconds)

    monkeypatch.setattr(keys, "MOST_DEDUPE_SECONDS", 30)
    monkeypatch.setattr(keys, "time", SimpleNamespace(sleep=sleep, monotonic=time.monotonic))
    return is_waiting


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
def test_key_that_no_insert_can_store_raises_and_does_not_hang(db):
    connection.cursor().execute("CREATE UNIQUE INDEX only_one ON task_coordinator_job (method)")
    with pytest.raises(IntegrityError, match="only_one"), transaction.atomic():
        schedule_many("echo", [{"k": 1}, {"k": 2}], idempotency_key=lambda params: params["k"])


@pytest.mark.postgres
@pytest.mark.parametrize("commits", [True, False])
def test_two_transactions_with_one_idempotency_key_make_one_job(callers, commits):
    first, second = callers(), callers()
    original = first.do(schedule, "echo", idempotency_key="k")
    waiting = second.start(schedule, "echo", idempotency_key="k")
    wait_until(is_anyone_waiting_for_a_lock)
    first.end(commits)
    job = waiting.result(30)
    second.end(commit=True)
    assert ids(Job.objects.all()) == [job.pk]
    assert (job.pk == original.pk) is commits


@pytest.mark.parametrize("key", KEYS)
def test_racing_callers_agree_on_one_job_a_key_in_whatever_order(transactional_db, patient, key):
    def add(step):
        params = [{"n": n} for n in range(40)][::step]
        jobs = schedule_many("echo", params, **{key: lambda params: params["n"]})
        return ids(jobs[::step])

    results = concurrently(*(partial(add, step) for step in [1, -1] * 3))
    assert results == [results[0]] * 6
    assert Job.objects.count() == 40


@pytest.mark.postgres
def test_twin_that_is_claimed_during_the_call_leaves_a_new_job(background, callers, patient):
    twin = schedule("echo", {"n": 1}, dedupe_key="k")
    claimer, adder = callers(), callers()
    claimer.do(Job.objects.select_for_update().get)
    waiting = adder.start(schedule, "echo", {"n": 2}, dedupe_key="k")
    assert patient.wait(30)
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


@pytest.mark.postgres
@pytest.mark.parametrize("are_stored", [False, True])
def test_dedupe_keys_in_opposite_orders_do_not_deadlock_and_lose_no_params(callers, are_stored):
    for key in "ab" * are_stored:
        schedule("echo", dedupe_key=key)
    first, second = callers(), callers()
    first.do(schedule, "echo", {"n": 1}, dedupe_key="a")
    second.do(schedule, "echo", {"n": 2}, dedupe_key="b")

    crossing = [
        first.start(schedule, "echo", {"n": 3}, dedupe_key="b"),
        second.start(schedule, "echo", {"n": 4}, dedupe_key="a"),
    ]

    assert [call.exception(10) for call in crossing] == [None, None]
    first.end(commit=True)
    second.end(commit=True)
    assert sorted(job.params["n"] for job in Job.objects.all()) == [1, 2, 3, 4]


@pytest.mark.postgres
@pytest.mark.parametrize("is_stored", [False, True])
def test_calls_beside_an_open_transaction_with_their_dedupe_key_share_a_second_job(
    callers, is_stored
):
    if is_stored:
        schedule("echo", dedupe_key="k")
    held = callers().do(schedule, "echo", dedupe_key="k")
    caller = callers()
    caller.do(lambda: connection.cursor().execute("SET LOCAL lock_timeout = '7s'"))

    jobs = [caller.do(schedule, "echo", {"n": n}, dedupe_key="k") for n in range(3)]

    assert jobs[0] == jobs[1] == jobs[2] != held
    assert (jobs[2].params, jobs[2].dedupe_key) == ({"n": 2}, "k")
    assert caller.do(lambda: connection.cursor().execute("SHOW lock_timeout").fetchone()) == ("7s",)


@pytest.mark.postgres
def test_held_dedupe_key_does_not_cost_the_other_keys_of_a_call_their_merge(callers):
    add = partial(schedule_many, "echo", dedupe_key=lambda params: params["k"])
    [stored] = add([{"k": "stored"}])
    callers().do(add, [{"k": "held"}])

    jobs = callers().do(add, [{"k": "held"}, {"k": "stored"}, {"k": "new"}, {"k": "new"}])

    assert (jobs[1], jobs[2]) == (stored, jobs[3])


@pytest.mark.postgres
def test_dedupe_key_that_another_commits_after_our_snapshot_adds_a_second_job(callers):
    caller = callers()
    isolate = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1"
    caller.do(lambda: connection.cursor().execute(isolate))
    unseen = schedule("echo", dedupe_key="k")
    assert caller.do(schedule, "echo", dedupe_key="k") != unseen


def test_dedupe_key_with_an_idempotency_key_is_refused(db, admin_client):
    with pytest.raises(InvalidValue, match="dedupe_key cannot go with idempotency_key"):
        schedule("echo", dedupe_key="a", idempotency_key="b")

    form = {"method": "echo", "dedupe_key": "a", "idempotency_key": "b"}
    assert "not both" in admin_client.post("/admin/task_coordinator/job/add/", form).text
    assert not Job.objects.exists()


@pytest.mark.postgres
@pytest.mark.parametrize("commits", [True, False])
def test_dedupe_key_makes_one_job_if_the_other_transaction_ends_in_time(callers, patient, commits):
    first, second = callers(), callers()
    first.do(schedule, "echo", {"n": 1}, dedupe_key="k")
    waiting = second.start(schedule, "echo", {"n": 2}, dedupe_key="k")
    assert patient.wait(30)
    first.end(commits)
    job = waiting.result(30)
    second.end(commit=True)
    assert list(Job.objects.values_list("id", "params")) == [(job.pk, {"n": 2})]


@pytest.mark.postgres
def test_new_params_reach_a_second_job_too(callers):
    schedule("echo", {"n": 1}, dedupe_key="k")
    caller = callers()
    caller.do(Job.objects.select_for_update().get)
    schedule("echo", {"n": 2}, dedupe_key="k")
    caller.end(commit=True)

    schedule("echo", {"n": 3}, dedupe_key="k")

    assert [job.params for job in Job.objects.all()] == [{"n": 3}] * 2
