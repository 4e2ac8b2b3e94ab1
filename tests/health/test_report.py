from datetime import timedelta

import pytest
from django.db import connection

from task_coordinator import Scheduler, schedule
from task_coordinator.health import methods, snapshots
from task_coordinator.health.figures import Count, roughly
from task_coordinator.health.report import report
from tests.support.factories import IntervalLockFactory, JobFactory

from .rows import ago, ended, many, processor

pytestmark = pytest.mark.django_db


def problems(**options):
    found = report("default", **options).problems
    return {problem.kind: f"{problem.message} {problem.cure}" for problem in found}


def test_oldest_wait_is_that_of_any_priority_and_of_unpromoted_jobs():
    for priority, minutes in ((9, 1), (0, 30), (0, 2), (-9, 3)):
        JobFactory(priority=priority, run_at=ago(minutes=minutes))
    JobFactory(method="late", status="scheduled", run_at=ago(minutes=7))
    JobFactory(method="later", status="scheduled")
    waits = {
        m.name: m.oldest_wait and m.oldest_wait.seconds // 60 for m in report("default").methods
    }
    assert waits == {"echo": 30, "late": 7, "later": None}


def test_large_backlog_is_capped_and_hides_no_small_one(monkeypatch):
    monkeypatch.setitem(methods.BUDGETS, "ready", 100)
    many(101, method="a"), many(3, method="b")
    counts = [method.jobs["ready"] for method in report("default").methods]
    assert counts == [Count(100, is_capped=True), Count(3), Count()]
    assert str(Count(1000, is_capped=True)) == "1,000+"


def test_run_times_are_those_of_recent_successes():
    for seconds in range(1, 21):
        ended("succeeded", ago(minutes=1), took=seconds)
    ended("succeeded", ago(days=2), 30, took=500), ended("failed", ago(minutes=1), took=900)
    [method] = report("default").methods
    assert (method.run_time(0.5).seconds, method.run_time(0.95).seconds) == (11, 20)


def test_due_work_needs_a_processor_that_serves_it():
    JobFactory(status="scheduled")
    assert problems() == {}
    JobFactory(status="scheduled", run_at=ago(seconds=5))
    processor("other")
    assert "runprocessor" in problems()["unserved"]
    processor("echo")
    assert problems() == {}
    JobFactory(method="gone")
    assert "not in JOB_HANDLERS" in problems()["unserved"]


def test_long_wait_is_a_problem_and_a_pause_is_named_as_its_cause():
    processor("echo")
    JobFactory(run_at=ago(minutes=4))
    assert problems() == {}
    assert "has waited 4min" in problems(max_wait=timedelta(minutes=3))["long-wait"]
    Scheduler().pause("echo")
    assert "paused" in problems(max_wait=timedelta(minutes=3))["long-wait"]


def test_running_job_that_nobody_will_recover_is_a_problem():
    JobFactory(status="running", processor=1)
    assert [*problems()] == ["abandoned"]


@pytest.mark.parametrize("crowd", ["failed", "blocked"])
def test_job_blocked_by_a_failure_is_a_problem_until_that_is_retried(crowd):
    processor("echo")
    many(5, status=crowd)
    failed = JobFactory(status="timed-out")
    schedule("echo", after_finished=failed), schedule("echo", after=schedule("echo"))
    schedule("echo", after=failed).cancel()
    assert problems() == {}
    schedule("echo", after=failed), schedule("echo", after=failed)
    assert f"2 jobs are blocked by a failure, and wait for #{failed.pk}." in problems()["blocked"]
    failed.retry()
    assert problems() == {}


def test_schedule_that_nobody_declares_is_a_problem():
    IntervalLockFactory(name="made-at-run-time")
    IntervalLockFactory(name="nightly", declared_by=1)
    processor("echo")
    assert 'the schedule "nightly", so' in problems()["undeclared"]
    processor("echo", schedules=["nightly"])
    assert problems() == {}


def test_schedule_that_does_not_tick_is_a_problem():
    lock = IntervalLockFactory(interval=None, cron="nonsense", next_run_at=ago(minutes=1))
    assert "Correct its rule" in problems()["stalled"]
    lock.pause()
    assert problems() == {}


def test_old_snapshot_is_named_once_it_is_old_or_harmful(postgres, monkeypatch):
    with postgres.connect(connection.settings_dict["NAME"]) as reader:
        reader.execute("SET application_name = 'nightly report'")
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        assert problems() == {}
        named = f"session {reader.info.backend_pid} (nightly report)"
        assert named in problems(max_wait=timedelta(0))["old-snapshot"]

        monkeypatch.setattr(snapshots, "_BRIEF", timedelta(0))
        monkeypatch.setattr(snapshots, "HARMFUL_JOBS", 3)
        ended("succeeded", ago(seconds=0), 2)
        assert problems() == {}
        ended("succeeded", ago(seconds=0))
        assert named in problems()["old-snapshot"]
        reader.execute("COMMIT")
        assert problems(max_wait=timedelta(0)) == {}


@pytest.mark.postgres
def test_report_leaves_the_callers_planner_alone():
    report("default")
    with connection.cursor() as cursor:
        cursor.execute("SHOW enable_seqscan")
        assert cursor.fetchone() == ("on",)


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (0.0012, "1.2ms"),
        (0.25, "250ms"),
        (0.9999, "1s"),
        (2.54, "2.5s"),
        (59.9, "1min"),
        (3725, "1h 2min"),
    ],
)
def test_spans_are_rounded_for_reading(seconds, words):
    assert roughly(timedelta(seconds=seconds)) == words
