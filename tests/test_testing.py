"""`run_jobs` and `time_out`, inside a test's transaction and outside one."""

from datetime import datetime, timedelta
from itertools import pairwise

import pytest
from asgiref.sync import sync_to_async
from django.db import IntegrityError, connection, transaction
from django.test import TestCase, override_settings
from django.utils import timezone

from task_coordinator import Scheduler, aschedule, every, schedule, schedule_many, signals
from task_coordinator.exceptions import InvalidTransition, InvalidValue, UnknownMethod
from task_coordinator.models import Job, Lease
from task_coordinator.testing import run_jobs, time_out
from tests.support import handler
from tests.support.factories import JobFactory
from tests.testapp.models import Note

ECHO = "tests.testapp.handlers.echo"


pytestmark = pytest.mark.django_db
outside_too = pytest.mark.parametrize(
    (),
    [
        pytest.param(id="inside"),
        pytest.param(id="outside", marks=pytest.mark.django_db(transaction=True)),
    ],
)


def notes():
    return list(Note.objects.order_by("id").values_list("text", flat=True))


def write_with_hook(job):
    with transaction.atomic():
        Note.objects.create(text="handler")
        transaction.on_commit(lambda: Note.objects.create(text="hook"))
    if job.params.get("fail"):
        raise RuntimeError("Failed after writing")


@outside_too
def test_due_jobs_run_in_the_order_of_a_processor_and_come_back_as_stored(settings):
    settings.JOB_HANDLERS = {"a": ECHO, "b": handler("async_echo")}
    a1, a2, a3 = schedule_many("a", [{"n": n} for n in range(3)])
    b1 = schedule("b", {"n": 9})
    urgent = schedule("b", priority=5)
    later = schedule("a", delay="1h")

    ran = run_jobs()

    assert ran == [urgent, a1, b1, a2, a3]
    assert {job.status for job in ran} == {"succeeded"}
    assert ran[2].result == {"n": 9}
    assert Job.objects.get(pk=later.pk).status == "scheduled"
    assert run_jobs() == []
    assert not Lease.objects.exists()


def test_jobs_that_others_add_or_unblock_run_too(settings):
    settings.JOB_HANDLERS = {"echo": ECHO, "parent": lambda job: schedule("echo").pk}
    parent = schedule("parent")
    first, second = schedule_many("echo", [{}, {}], serial_key="k", after=parent)

    ran = run_jobs()

    assert len(ran) == 4
    assert ran.index(parent) < ran.index(first) < ran.index(second)


def test_methods_and_pauses_are_heeded(settings):
    settings.JOB_HANDLERS = {"mail.send": ECHO, "mail.paused": ECHO, "other": ECHO}
    wanted, _, _ = [schedule(method) for method in settings.JOB_HANDLERS]
    Scheduler().pause("mail.paused")

    assert run_jobs("1h", methods="mail.*") == [wanted]
    with pytest.raises(UnknownMethod, match='Did you mean "other"'):
        run_jobs(methods=["otehr"])


@outside_too
@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ([], "Name one, or give None for all"),
        ([1], r"methods: \[1\] is not a name"),
        (5, "methods: 5 is not a name"),
        ("echo:timeout", 'is served with its method. Name "echo"'),
    ],
)
def test_wrong_choice_of_methods_is_explained(methods, message):
    with pytest.raises((InvalidValue, UnknownMethod), match=message):
        run_jobs(methods=methods)


def test_time_out_of_an_id_is_explained():
    with pytest.raises(InvalidValue, match="is not a job"):
        time_out(schedule("echo").pk)


def test_error_is_raised_once_it_is_recorded(settings):
    settings.JOB_HANDLERS = {"fail": handler("fail", handle_failure=ECHO)}
    job = schedule("fail")

    with pytest.raises(RuntimeError, match="Out of paper"):
        run_jobs()

    assert Job.objects.get(pk=job.pk).status == "failed"
    assert [follow_up.original for follow_up in run_jobs()] == [job]


def test_until_runs_retries_and_delayed_jobs_in_the_order_of_their_times(settings, ledger):
    settings.JOB_HANDLERS = {"echo": ECHO, "fail": handler("fail", retries=5, backoff="10min")}
    flaky = schedule("fail", {"times": 2})
    between, beyond = schedule("echo", delay="15min"), schedule("echo", delay="25min")

    ran = run_jobs("20min", raise_errors=False)

    assert [entry.job for entry in ledger.entries("start")] == [
        job.pk for job in (flaky, flaky, between, flaky)
    ]
    assert [(job.status, job.attempt) for job in ran] == [("succeeded", 3), ("succeeded", 1)]
    assert ran[1].started_at >= between.run_at
    assert run_jobs(beyond.run_at - timedelta(minutes=1)) == []
    assert run_jobs(beyond.run_at) == [beyond]
    assert schedule("echo").created_at < timezone.now() + timedelta(minutes=1)


def test_until_waits_out_a_rate_limit_and_expires_what_comes_too_late(settings):
    settings.JOB_HANDLERS = {"echo": handler("echo", rate_limit="2/h", expires="90min")}
    schedule_many("echo", [{}] * 5)

    assert len(run_jobs()) == 2
    assert len(run_jobs("3h")) == 2
    assert Job.objects.filter(status="cancelled").count() == 1


def test_schedules_tick_only_when_asked_and_miss_no_tick(settings):
    settings.JOB_HANDLERS = {"echo": ECHO, "unserved": ECHO}
    settings.JOB_SCHEDULES = {"hourly": {"method": "echo", "cron": "@hourly"}}
    often = every("often", "echo", interval="20min")
    every("busy", "unserved", interval="100ms")

    assert run_jobs("3h") == []
    ran = run_jobs("3h", schedules=True, methods=["echo"])

    ticks = [job.tick for job in ran if job.interval_lock == often]
    assert {b - a for a, b in pairwise(ticks)} == {timedelta(minutes=20)}
    assert sum(job.interval_lock.name == "hourly" for job in ran) == 3
    assert [job.tick for job in ran] == sorted(job.tick for job in ran)


def test_max_jobs_ends_a_job_that_goes_on_for_ever(settings, caplog):
    settings.JOB_HANDLERS = {"again": lambda job: schedule("again").pk}
    schedule("again")

    assert len(run_jobs(max_jobs=5)) == 5
    assert "max_jobs" in caplog.text


@pytest.mark.parametrize("until", [5, "soon", datetime(2030, 1, 1)])
def test_until_that_is_not_a_duration_or_an_instant_is_refused(until):
    with pytest.raises(InvalidValue, match=r"^until: "):
        run_jobs(until)


@outside_too
@pytest.mark.parametrize(
    ("atomic", "fail", "kept"),
    [(False, False, True), (False, True, True), (True, False, True), (True, True, False)],
)
def test_writes_and_hooks_take_effect_as_under_a_processor(settings, atomic, fail, kept):
    settings.JOB_HANDLERS = {"write": {"handle": write_with_hook, "atomic": atomic}}
    schedule("write", {"fail": fail})

    [job] = run_jobs(raise_errors=False)

    assert job.status == ("failed" if fail else "succeeded")
    assert notes() == (["handler", "hook"] if kept else [])


@outside_too
@pytest.mark.parametrize(("atomic", "status"), [(False, "failed"), (True, "succeeded")])
def test_hook_that_raises_fails_only_a_job_that_has_not_committed(settings, atomic, status):
    def handle(job):
        transaction.on_commit(lambda: 1 / 0)

    settings.JOB_HANDLERS = {"hook": {"handle": handle, "atomic": atomic}}
    schedule("hook")

    assert [job.status for job in run_jobs(raise_errors=False)] == [status]


def test_hooks_run_once_and_the_tests_own_are_left(settings, django_capture_on_commit_callbacks):
    settings.JOB_HANDLERS = {"write": write_with_hook}
    schedule("write")

    with django_capture_on_commit_callbacks(execute=True):
        transaction.on_commit(lambda: Note.objects.create(text="test"))
        run_jobs()

    assert notes() == ["handler", "hook", "test"]


@pytest.mark.parametrize("is_raw", [False, True])
def test_database_error_in_a_handler_leaves_the_tests_transaction_usable(settings, is_raw):
    note = Note.objects.create(text="before")

    def collide(job):
        if not is_raw:
            Note.objects.create(pk=note.pk)
        with connection.cursor() as cursor:
            cursor.execute("INSERT INTO testapp_note (id, text) VALUES (%s, '')", [note.pk])

    settings.JOB_HANDLERS = {"collide": collide}
    schedule("collide")

    with pytest.raises(IntegrityError):
        run_jobs()

    assert (notes(), Job.objects.get().status) == (["before"], "failed")


def test_handler_may_be_durable_report_progress_and_change_the_time_zone(settings):
    def handle(job):
        with transaction.atomic(durable=True):
            job.set_progress(1, 2)
        timezone.activate("Asia/Tokyo")

    settings.JOB_HANDLERS = {"handle": handle}
    schedule("handle")

    assert run_jobs()[0].progress == {"done": 1, "total": 2, "message": ""}
    assert timezone.get_current_timezone_name() == "UTC"


@outside_too
@pytest.mark.parametrize("atomic", [False, True])
def test_each_signal_is_sent_once(settings, atomic):
    settings.JOB_HANDLERS = {"echo": handler("echo", atomic=atomic)}
    heard = []

    def hear(signal, job, **_):
        heard.append((signal, job.status))

    for signal in (signals.job_started, signals.job_timed_out, signals.job_finished):
        signal.connect(hear)
    time_out(schedule("echo"))
    schedule("echo")
    run_jobs()
    for signal in (signals.job_started, signals.job_timed_out, signals.job_finished):
        signal.disconnect(hear)

    assert heard == [
        (signals.job_timed_out, "timed-out"),
        (signals.job_finished, "timed-out"),
        (signals.job_started, "running"),
        (signals.job_finished, "succeeded"),
    ]


@pytest.mark.parametrize("keywords", [{}, {"delay": "1h"}, {"serial_key": "k"}])
def test_time_out_ends_only_that_job_and_adds_its_follow_up(settings, ledger, keywords):
    settings.JOB_HANDLERS = {"echo": handler("echo", handle_timeout=ECHO)}
    other, job = schedule("echo"), schedule("echo", {"n": 1}, **keywords)

    time_out(job)

    assert (job.status, job.attempt, job.history.count()) == ("timed-out", 1, 1)
    assert ledger.count() == 0
    bystander, follow_up = run_jobs()
    assert (bystander, follow_up.result) == (other, {"n": 1, "originalJobId": job.pk})


def test_time_out_of_a_running_job_leads_to_its_retry(settings):
    settings.JOB_HANDLERS = {"echo": handler("echo", retries=1)}
    job = JobFactory(status="running")

    assert time_out(job).status == "scheduled"
    assert [(job.status, job.attempt) for job in run_jobs("1min")] == [("succeeded", 2)]


def test_time_out_refuses_a_job_that_could_not_be_running():
    blocked = schedule("echo", after=schedule("echo"))
    for job in (blocked, JobFactory(status="succeeded")):
        with pytest.raises(InvalidTransition, match=f"is {job.status}"):
            time_out(job)
    Scheduler().pause("echo")
    with pytest.raises(InvalidTransition, match="paused"):
        time_out(schedule("echo"))


async def write_asynchronously(job):
    await Note.objects.acreate(text=f"after {await Note.objects.acount()}")


@override_settings(JOB_HANDLERS={"write": write_asynchronously})
class InATestCase(TestCase):
    @classmethod
    def setUpTestData(cls):
        Note.objects.create(text="fixture")

    def test_async_handler_shares_the_tests_transaction(self):
        schedule("write")
        run_jobs()
        self.assertEqual(notes(), ["fixture", "after 1"])

    async def test_async_test_can_run_jobs(self):
        await aschedule("write")
        await sync_to_async(run_jobs)()
        self.assertEqual(await sync_to_async(notes)(), ["fixture", "after 1"])
