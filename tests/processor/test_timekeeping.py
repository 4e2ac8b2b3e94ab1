"""Schedules, and jobs that are not due yet, in real processors."""

from contextlib import ExitStack
from datetime import timedelta
from itertools import pairwise

import pytest
from django.db import transaction
from django.utils import timezone

from task_coordinator import Processor, every, schedule
from task_coordinator.models import IntervalLock, Job
from task_coordinator.values.recurrence import EPOCH
from tests.support import handler, holds_for, wait_for_status, wait_until

ONE_WORKER = ("--processes", "1")
TENTH = timedelta(milliseconds=100)
SHORT_LEASE = {"LEASE": "3s"}
# Python imports it before anything else, in the supervisor and in each worker.
SKEWED_CLOCK = """
    import datetime, os, time

    skew, real_time = float(os.environ.get("SKEW", 0)), time.time
    time.time = lambda: real_time() + skew


    class AnyDatetime(type):
        def __instancecheck__(cls, value):
            return isinstance(value, real_datetime)


    real_datetime = datetime.datetime


    class Skewed(real_datetime, metaclass=AnyDatetime):
        def __new__(cls, *args, **keywords):
            return real_datetime(*args, **keywords)

        @classmethod
        def now(cls, tz=None):
            return real_datetime.fromtimestamp(time.time(), tz)


    # psycopg must know the real class.
    import psycopg

    datetime.datetime = Skewed
"""


def start_all(site, environments):
    processors = [site.start(*ONE_WORKER, wait=False, env=env) for env in environments]
    for processor in processors:
        processor.wait_for(processor.is_serving, 100)
    return processors


def ticks(name):
    runs = Job.objects.filter(interval_lock__name=name).order_by("id")
    return list(runs.values_list("tick", flat=True))


def stored(name):
    return wait_until(IntervalLock.objects.filter(name=name).first)


def go_back(name, count):
    """As if every processor had been down for the last `count` ticks."""
    row = stored(name)
    first = row.rule.next_after(timezone.now()) - count * row.interval
    IntervalLock.objects.filter(pk=row.pk).update(next_run_at=first)
    return [first + n * row.interval for n in range(count)]


@pytest.mark.postgres
@pytest.mark.parametrize(
    ("skews", "count"),
    [([600, -600], 10), pytest.param([600, -600, 0, 0] * 2, 200, marks=pytest.mark.slow)],
)
@pytest.mark.timeout(240)
def test_hosts_whose_clocks_differ_make_one_job_a_tick_and_start_none_early(
    site, ledger, skews, count
):
    site.write_module("sitecustomize", SKEWED_CLOCK)
    processors = start_all(site, [{"SKEW": str(skew)} for skew in skews])
    later = schedule("echo", delay="5min")
    created = timezone.now()
    row = every("echo", interval=TENTH, offset="7ms", catch_up="all")
    ledger.wait("end", count=count, timeout=100)
    assert [processor.stop() for processor in processors] == [0] * len(skews)

    made = ticks("echo")
    first = made[0]
    assert created < first <= row.next_run_at  # It may have ticked before every() read it back.
    assert made == [first + n * TENTH for n in range(len(made))]
    assert (first - EPOCH) % TENTH == timedelta(milliseconds=7)
    assert made[-1] < timezone.now()
    for run in Job.objects.filter(status="succeeded"):
        assert ledger.count("start", run) == 1
        assert run.tick <= run.started_at < timezone.now()
    assert ledger.count("start", later) == 0
    assert any(abs(entry.time - first.timestamp()) > 400 for entry in ledger.entries("start"))


def test_run_slower_than_its_interval_never_overlaps_itself_across_three_processors(site, ledger):
    site.configure(
        JOB_HANDLERS={"sleep": handler("sleep")},
        JOB_SCHEDULES={"sleep": {"interval": "100ms", "params": {"seconds": 0.35}}},
    )
    start_all(site, [{}] * 3)
    ledger.wait("end", count=ledger.count("end") + 4)
    assert ledger.peak() == 1
    assert IntervalLock.objects.get().skipped >= 3


def test_restarted_processor_runs_missed_ticks_as_catch_up_says(site):
    policies = ("latest", "none", "all")
    rule = {"method": "echo", "interval": "1000d"}
    site.configure(JOB_SCHEDULES={name: {**rule, "catch_up": name} for name in policies})
    site.burst(*ONE_WORKER)
    assert not Job.objects.exists()
    missed = {name: go_back(name, 10) for name in policies}
    site.burst(*ONE_WORKER)
    assert [ticks(name) for name in policies] == [missed["latest"][-1:], [], missed["all"]]
    assert set(Job.objects.values_list("status", flat=True)) == {"succeeded"}


def test_restarts_more_often_than_the_interval_do_not_starve_a_schedule(site):
    site.configure(JOB_SCHEDULES={"echo": {"interval": "1s"}})

    def restart():
        with Processor():
            wait_for_status(schedule("echo"), "succeeded")
        return len(ticks("echo")) >= 3

    wait_until(restart, interval=0.1)
    assert all(earlier < later for earlier, later in pairwise(ticks("echo")))


def test_backlog_of_ticks_is_worked_off_without_waiting_for_polls(site, ledger):
    site.configure(TASK_COORDINATOR={"POLL_INTERVAL": "1min"})
    every("echo", interval="1h", catch_up="all")
    missed = go_back("echo", 20)
    with Processor():
        ledger.wait("end", count=20)
    assert ticks("echo")[:20] == missed


def test_running_processor_follows_changes_at_once_past_a_corrupt_row(site, ledger, caplog):
    site.configure(TASK_COORDINATOR={"POLL_INTERVAL": "1min"})
    IntervalLock.objects.create(name="bad", method="echo", cron="0 0 31 2 *", next_run_at=EPOCH)
    with Processor():
        wait_until(lambda: 'The schedule "bad" cannot tick' in caplog.text)
        row = every("echo", interval="100ms")
        ledger.wait("end", count=2)
        row.pause()
        count = len(ticks("echo"))
        holds_for(lambda: len(ticks("echo")) == count, 0.4)
        row.resume()
        wait_until(lambda: len(ticks("echo")) > count)


@pytest.mark.postgres
def test_schedule_that_a_caller_has_locked_holds_up_no_other_at_a_start(site, ledger):
    locked = every("locked", "echo", interval="1h")
    site.configure(
        JOB_SCHEDULES={
            "echo": {"interval": "100ms"},
            "locked": {"method": "echo", "cron": "@yearly"},
        }
    )
    with ExitStack() as stack:
        with transaction.atomic():
            locked.skip(2)
            stack.enter_context(Processor())
            ledger.wait("end", count=2)
        wait_until(lambda: stored("locked").cron == "@yearly")
    assert stored("locked").skips_left == 2


def test_handler_can_back_its_schedule_off(site):
    def poll(job):
        job.interval_lock.backoff()

    site.configure(JOB_HANDLERS={"poll": poll})
    with Processor():
        every("poll", interval="100ms", catch_up="all")
        wait_until(lambda: len(ticks("poll")) >= 4)
    assert [(b - a) // TENTH for a, b in pairwise(ticks("poll")[:4])] == [2, 3, 5]


def test_stuck_run_blocks_its_schedule_only_until_its_timeout(site, ledger):
    site.configure(JOB_HANDLERS={"sleep": handler("sleep")})
    every("sleep", interval="100ms", timeout="300ms")
    site.start(*ONE_WORKER)
    ledger.wait("start", count=2)
    assert Job.objects.earliest("id").status == "timed-out"
    assert ledger.peak() == 1


def test_schedule_ticks_again_after_its_processor_is_killed(site, ledger):
    site.configure(
        JOB_HANDLERS={"hold": handler("hold")},
        JOB_SCHEDULES={"hold": {"interval": "100ms"}},
        TASK_COORDINATOR=SHORT_LEASE,
    )
    victim = site.start(*ONE_WORKER)
    lost = Job.objects.get(pk=ledger.wait("start").job)
    victim.kill()
    ledger.open_gate()
    site.start(*ONE_WORKER)
    wait_for_status(lost, "timed-out")
    wait_until(Job.objects.filter(status="succeeded").exists)
    assert ledger.count("start", lost) == 1


@pytest.mark.postgres
@pytest.mark.slow
def test_successor_of_a_frozen_run_sends_possible_overrun(site, ledger):
    source = """
        from task_coordinator.signals import possible_overrun
        from tests.support.ledger import record
        from tests.testapp.handlers import hold

        possible_overrun.connect(lambda job, **_: record("overrun", job), weak=False)
    """
    site.write_module("watched", source)
    site.configure(JOB_HANDLERS={"hold": handler("hold")}, TASK_COORDINATOR=SHORT_LEASE)
    watched = {"JOB_HANDLERS": {"hold": "watched.hold"}}
    row = every("hold", interval="1000d")
    frozen_run = row.run_now()
    frozen = site.start(*ONE_WORKER, settings=watched)
    ledger.wait("start", frozen_run)
    frozen.freeze()
    ledger.open_gate()
    site.start(*ONE_WORKER, settings=watched)
    every("hold", interval="100ms")
    successor = ledger.wait("start", count=2)
    frozen.thaw()
    ledger.wait("start", count=4)
    assert [entry.job for entry in ledger.entries("overrun")] == [successor.job]
    assert wait_for_status(frozen_run, "timed-out").result is None


@pytest.mark.slow
def test_rolling_deploy_loses_no_schedule_and_keeps_pauses_and_skips(site, ledger):
    often, seldom = {"method": "echo", "interval": "100ms"}, {"method": "echo", "interval": "1000d"}
    site.configure(TASK_COORDINATOR=SHORT_LEASE)
    old = {"JOB_SCHEDULES": {"retired": often, "kept": seldom}}
    new = {
        "JOB_HANDLERS": {"echo": handler("echo"), "added": handler("echo")},
        "JOB_SCHEDULES": {"added": {"interval": "100ms"}, "kept": {**seldom, "priority": 9}},
    }
    first = site.start(*ONE_WORKER, settings=old)
    stored("kept").pause()
    stored("kept").skip(3)
    upgraded = site.start(*ONE_WORKER, settings=new)
    wait_until(lambda: ticks("added") and ticks("retired"))

    # An old one that restarts in mid-deploy stores its own definition, but only while it lives.
    straggler = site.start(*ONE_WORKER, settings=old)
    wait_until(lambda: stored("kept").priority is None)
    assert (first.stop(), straggler.stop()) == (0, 0)
    wait_until(lambda: stored("kept").priority == 9)
    assert (stored("kept").paused, stored("kept").skips_left) == (True, 3)
    retired, added = ticks("retired"), ticks("added")
    wait_until(lambda: len(ticks("added")) > len(added) + 3)
    assert ticks("retired") == retired

    # After a rollback, the newer method's work waits with no attempt spent.
    assert upgraded.stop() == 0
    with_added = Job.objects.create(method="added")
    added = ticks("added")
    site.start(*ONE_WORKER, settings=old)
    wait_until(lambda: len(ticks("retired")) > len(retired) + 3)
    assert wait_for_status(with_added, "ready").attempt == 0
    assert (ticks("added"), IntervalLock.objects.count()) == (added, 3)
