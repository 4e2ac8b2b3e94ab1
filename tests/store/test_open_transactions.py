"""A caller's open transaction holds up only the jobs that it touched, and loses no wake-up.

`background` has a processor's lock timeout, so a step that waited for a caller would raise.
"""

from datetime import timedelta

import pytest

from task_coordinator import schedule, schedule_many
from task_coordinator.db import batching
from task_coordinator.exceptions import InvalidValue
from task_coordinator.models import Job
from tests.support import handler, wait_until

from .driver import ids, is_anyone_waiting_for_a_lock, statuses

pytestmark = pytest.mark.postgres

CROWD = [{"n": n} for n in range(batching.ROWS + 1)]


def lock(*jobs):
    list(Job.objects.filter(pk__in=ids(jobs)).select_for_update())


def test_locked_jobs_are_passed_over_by_claims_promotion_and_expiry(background, callers):
    def trio():
        return [schedule("echo", **more) for more in ({}, {"delay": "1s"}, {"expires": "1s"})]

    held, free = trio(), trio()
    caller = callers()
    caller.do(lock, *held)
    background.skip(seconds=2)
    background.run()
    assert statuses(*free) == ["succeeded", "succeeded", "cancelled"]
    caller.end(commit=False)
    background.run()
    assert statuses(*held) == statuses(*free)


def test_outcome_of_a_locked_job_is_kept_for_the_next_round(background, callers):
    held, free = schedule_many("echo", [{}] * 2)
    claims = background.claim()
    caller = callers()
    caller.do(held.cancel)
    done = background.end(claims)
    assert (ids(done.locked), ids(done.saved)) == ([held.pk], [free.pk])
    caller.end(commit=False)
    assert background.end(done.locked).saved == done.locked


def test_serial_job_in_an_open_transaction_takes_no_turn_and_misses_none(background, callers):
    caller = callers()
    slow = caller.do(schedule, "echo", serial_key="k")
    quick = schedule("echo", serial_key="k")
    assert background.run() == [quick.pk]
    caller.end(commit=True)
    assert background.run() == [slow.pk]


def test_key_whose_oldest_job_is_locked_is_passed_over_and_starves_no_other(background, callers):
    first, *_ = schedule_many("echo", [*CROWD, {}], serial_key="k")
    other = schedule("echo", serial_key="other")
    caller = callers()
    caller.do(lock, first)
    assert background.run() == [other.pk]
    caller.end(commit=False)
    assert background.run() == [first.pk]


def test_more_than_a_batch_of_locked_keys_starve_no_other(background, callers):
    heads = schedule_many("echo", CROWD, serial_key=lambda params: params["n"])
    schedule_many("echo", CROWD, serial_key=lambda params: params["n"])
    other = schedule("echo", serial_key="other")
    callers().do(lock, *heads)
    assert background.run() == [other.pk]


@pytest.mark.parametrize("commits", [True, False])
def test_job_that_joins_a_line_as_its_holder_is_deleted_gets_a_turn(background, callers, commits):
    holder = schedule("echo", serial_key="k")
    background.promote()
    caller = callers()
    caller.do(holder.delete)
    joiner = schedule("echo", serial_key="k")
    assert background.run() == []
    caller.end(commits)
    assert background.run() + background.run() == ids([joiner] if commits else [holder, joiner])


@pytest.mark.parametrize("is_reviewed", [True, False])
@pytest.mark.parametrize("taken", [(0, 1), (1, 2)])
def test_two_callers_take_jobs_out_of_one_line(background, callers, taken, is_reviewed):
    jobs = schedule_many("echo", [{}] * 4, serial_key="k")
    if is_reviewed:
        background.promote()
    first, second = callers(), callers()
    for caller, n in zip((first, second), taken, strict=True):
        caller.do(lock, jobs[n])
    first.do(jobs[taken[0]].delete)
    deleting = second.start(jobs[taken[1]].delete)
    first.end(commit=True)
    deleting.result(30)
    second.end(commit=True)
    assert background.run() + background.run() == ids(Job.objects.order_by("id"))


def test_callers_that_take_waiting_jobs_out_of_a_line_do_not_wait_for_each_other(
    background, callers
):
    holder, *behind = schedule_many("echo", [{}] * 3, serial_key="k")
    background.promote()
    for job in behind:
        callers().do(job.reschedule, background.now() + timedelta(hours=1))
    assert background.run() == [holder.pk]


def test_parent_that_ends_before_its_dependant_commits_is_kept_and_counts(background, callers):
    parent = schedule("echo")
    caller = callers()
    child = caller.do(schedule, "echo", after=parent)
    assert background.run() == [parent.pk]
    background.skip(days=15)
    assert sum(background.prune()) == 0
    caller.end(commit=True)
    assert background.run() == [child.pk]


def test_parent_can_be_cancelled_before_its_dependant_commits(background, callers):
    parent = schedule("echo")
    caller = callers()
    child = caller.do(schedule, "echo", after=parent)
    parent.cancel()
    background.promote()
    caller.end(commit=True)
    background.promote()
    assert statuses(child) == ["cancelled"]


def test_dependant_of_a_parent_that_is_deleted_meanwhile_is_refused(callers):
    parent = schedule("echo")
    deleter, adder = callers(), callers()
    deleter.do(parent.delete)
    adding = adder.start(schedule, "echo", after=parent)
    wait_until(is_anyone_waiting_for_a_lock)
    deleter.end(commit=True)
    assert isinstance(adding.exception(30), InvalidValue)
    assert adder.do(Job.objects.count) == 0


@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_locked_fan_in_starves_no_other_dependant(background, callers, action):
    fan_in = schedule("echo", after=schedule_many("echo", CROWD))
    other = schedule("echo", after=schedule("echo"))
    claims = background.claim(most=2000)
    caller = callers()
    caller.do(getattr(fan_in, action))
    background.end(claims)
    assert background.run() == [other.pk]
    caller.end(commit=False)
    assert background.run() == [fan_in.pk]


def test_locked_parent_of_a_fan_out_starves_no_other_dependant(background, callers):
    parent = schedule("echo", delay="1h")
    schedule_many("echo", CROWD, after=parent)
    other = schedule("echo", after=schedule("echo"))
    callers().do(lock, parent)
    background.run()
    assert background.run() == [other.pk]


def test_locked_dependant_of_two_cancelled_parents_hears_of_both(background, callers):
    parents = schedule_many("echo", [{}] * 2)
    child = schedule("echo", after=parents)
    for parent in parents:
        parent.cancel()
    for retried in parents:
        caller = callers()
        caller.do(lock, child)
        background.promote()
        caller.end(commit=False)
        retried.retry()
        background.promote()
        assert statuses(child) == ["cancelled"]
        retried.cancel()
        child.retry()


def test_locked_history_does_not_shield_the_rest_from_pruning(background, callers):
    held = schedule_many("echo", CROWD)
    background.end(background.claim(most=2000))
    free = schedule("echo")
    background.run()
    callers().do(schedule, "echo", after=held)
    background.skip(days=15)
    assert sum(background.prune()) == 1
    assert statuses(free) == [None]


def test_locked_follow_up_does_not_end_the_sweep(background, callers, settings):
    entry = handler("echo")
    settings.JOB_HANDLERS = {"echo": {**entry, "handle_failure": entry["handle"]}, "next": entry}
    settings.TASK_COORDINATOR = {"RETENTION": {"failed": "1h"}}
    jobs = schedule("echo"), schedule("next")
    for job in jobs:
        background.run(job.method, "failed")
    background.run("echo:failure")
    callers().do(lock, jobs[0].follow_ups.get())
    background.skip(hours=2)
    background.prune()
    assert statuses(*jobs) == ["failed", None]
