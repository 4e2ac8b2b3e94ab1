"""Keys, limits, dependencies, cancelling and pruning, under real processors."""

import os
import random
import signal
from datetime import timedelta
from functools import partial

import psutil
import pytest
from django.db import connection
from django.utils import timezone

from task_coordinator import Processor, Scheduler, schedule, schedule_many
from task_coordinator.models import Job, Lease
from task_coordinator.store.cluster import limits
from task_coordinator.values.statuses import UNFINISHED
from tests.support import concurrently, handler, holds_for, wait_for_status, wait_until
from tests.testapp.control import entry

BRIEF = {"seconds": 0.01}
NO_POLLING = {"POLL_INTERVAL": "10min"}


def embed(site, concurrency=2):
    site.callback(Processor(concurrency=concurrency).start().stop, "0s")


def drain():
    wait_until(lambda: not Job.objects.filter(status__in=UNFINISHED).exists(), 60)
    assert set(Job.objects.values_list("status", flat=True)) == {"succeeded"}


@pytest.mark.parametrize(
    "processes", [2, pytest.param(8, marks=[pytest.mark.slow, pytest.mark.postgres])]
)
def test_workers_released_at_once_never_pass_a_limit_or_a_key(site, ledger, processes):
    handlers = {
        "single": handler("sleep", concurrency=1),
        "rated": handler("echo", rate_limit="10/500ms"),
        "serial": handler("sleep"),
    }
    site.configure(JOB_HANDLERS=handlers)
    for method in handlers:
        Scheduler().pause(method)
    schedule_many("single", [BRIEF] * 40)
    schedule_many("rated", [{}] * 40)
    serial = schedule_many("serial", [BRIEF] * 40, serial_key="k")
    for _ in range(2):
        site.start("--processes", str(processes // 2), "--concurrency", "4")
    assert ledger.count() == 0
    for method in handlers:
        Scheduler().resume(method)
    drain()
    assert ledger.peak(method="single") == ledger.peak(method="serial") == 1
    assert [e.job for e in ledger.entries("start", method="serial")] == [job.pk for job in serial]
    claimed = sorted(Job.objects.filter(method="rated").values_list("started_at", flat=True))
    assert min(b - a for a, b in zip(claimed, claimed[10:], strict=False)) >= timedelta(seconds=0.5)


@pytest.mark.parametrize("limit", [{"concurrency": 1}, {"rate_limit": "1/h"}])
def test_waiting_for_a_limit_takes_no_slot_and_spins_no_loop(site, ledger, monkeypatch, limit):
    site.configure(JOB_HANDLERS={"limited": handler("hold", **limit), "free": handler("echo")})
    asked, room = [], limits.room
    monkeypatch.setattr(limits, "room", lambda *args: asked.append(args) or room(*args))
    schedule_many("limited", [{}] * 5, priority=100)
    embed(site)
    assert schedule("free").wait("30s").status == "succeeded"
    ledger.wait("start", method="limited")
    assert asked
    asked.clear()
    holds_for(lambda: len(asked) < 10 and ledger.count("start", method="limited") <= 1, 1)


def test_keys_limits_and_dependencies_move_on_by_wake_ups_alone(site):
    handlers = {"echo": handler("echo"), "single": handler("echo", concurrency=1)}
    site.configure(JOB_HANDLERS={**handlers, "sum": entry("sum_up")}, TASK_COORDINATOR=NO_POLLING)
    embed(site)
    root = schedule("echo", delay="200ms")
    params = [{"n": n} for n in range(10)]
    parts = schedule_many("single", params, after=root)
    parts += schedule_many("echo", params, after=root, serial_key="k")
    assert schedule("sum", after=parts, delay="1500ms").wait("30s").result == 90


@pytest.mark.postgres
def test_no_job_is_left_behind_when_callers_race_several_promoters(site):
    site.configure(JOB_HANDLERS={"echo": handler("echo")})
    for _ in range(3):
        embed(site)

    def call(seed):
        chance, jobs = random.Random(seed), [schedule("echo")]
        for _ in range(40):
            parents = chance.sample(jobs[-5:], min(len(jobs), chance.randrange(3)))
            key = chance.choice(["a", "b", None])
            jobs.append(schedule("echo", serial_key=key, after_finished=parents))
            target = Job.objects.filter(pk=chance.choice(jobs[-5:]).pk)
            getattr(target, chance.choice(["cancel", "retry", "reschedule", "exists"]))()
            if chance.random() < 0.2:
                Job.objects.filter(pk=jobs.pop(chance.choice([-1, -2])).pk).delete()

    concurrently(*(partial(call, seed) for seed in range(4)))
    wait_until(lambda: not Job.objects.filter(status__in=UNFINISHED).exists(), 60)


@pytest.mark.parametrize("name", ["sleep", "async_sleep"])
def test_running_job_is_stopped_by_cancel_and_only_then_frees_its_key(site, ledger, name):
    site.configure(JOB_HANDLERS={"sleep": handler(name, retries=3)})
    job, behind = schedule_many("sleep", [{}, BRIEF], serial_key="k")
    site.start("--processes", "1")
    ledger.wait("start", job)
    job.cancel()
    wait_for_status(behind, "succeeded")
    assert (job.wait("0s").status, job.attempt, ledger.peak()) == ("cancelled", 1, 1)


def test_processor_expires_and_prunes_by_itself(site):
    site.configure(
        JOB_HANDLERS={"echo": handler("echo", expires="100ms")},
        TASK_COORDINATOR={"RETENTION": {"cancelled": "100ms"}},
    )
    Scheduler().pause("echo")
    schedule("echo")
    embed(site)
    wait_until(lambda: not Job.objects.exists())


@pytest.mark.slow
@pytest.mark.postgres
@pytest.mark.timeout(600)
def test_long_history_is_pruned_in_flat_memory_while_jobs_run(site):
    site.write_module(
        "audit",
        """
        from django.db.models.signals import post_delete

        def handle(job): ...
        def audit(instance, **_): str(instance)

        post_delete.connect(audit)
        """,
    )
    with connection.cursor() as cursor:
        cursor.execute(
            """INSERT INTO task_coordinator_job
                (method, params, status, priority, run_at, created_at, finished_at)
            SELECT 'echo', jsonb_build_object('text', repeat('x', 5000)), 'succeeded', 0, now(),
                now(), now() - interval '30 days' + n * interval '1 ms'
            FROM generate_series(1, 30000) AS n"""
        )
    processor = site.start("--processes", "1", settings={"JOB_HANDLERS": {"echo": "audit.handle"}})
    memory, old = [], Job.objects.filter(finished_at__lt=timezone.now() - timedelta(days=1))
    while old.exists():
        assert schedule("echo").wait("30s").status == "succeeded"
        memory.append(psutil.Process(processor.pid).memory_info().rss)
        holds_for(lambda: processor.returncode is None, 0.5)
    assert max(memory) - memory[0] < 30 * 2**20


@pytest.mark.postgres
def test_place_that_recovery_frees_is_taken_without_a_poll(site, ledger):
    site.configure(
        JOB_HANDLERS={"limited": {"handle": "tests.testapp.handlers.hold", "concurrency": 1}}
    )
    first, second = schedule("limited"), schedule("limited")
    dying = site.start("--processes", "1", "--max-jobs", "1")
    worker = ledger.wait("start", first).pid
    site.start("--processes", "1", settings={"TASK_COORDINATOR": {"POLL_INTERVAL": "1h"}})
    wait_until(lambda: Lease.objects.count() == 2)
    dying.signal(signal.SIGTERM)
    dying.wait_for_output("Stopping")

    os.kill(worker, signal.SIGKILL)

    ledger.wait("start", second, timeout=10)


@pytest.mark.postgres
def test_method_whose_limit_is_locked_holds_up_no_other(site, postgres):
    site.configure(JOB_HANDLERS={"a": handler("echo", concurrency=1), "b": handler("echo")})
    site.start("--processes", "1")
    for method in "ab":
        wait_for_status(schedule(method), "succeeded")

    with postgres.connect(connection.settings_dict["NAME"]) as other, other.transaction():
        assert other.execute("SELECT 1 FROM task_coordinator_limit FOR UPDATE").fetchall()
        held_up = schedule("a")
        for job in schedule_many("b", [{}] * 3):
            wait_for_status(job, "succeeded", timeout=10)

    wait_for_status(held_up, "succeeded")
