"""What Django documents of its Tasks framework holds on this backend."""

import asyncio
import logging
import sys
from datetime import datetime, timedelta
from functools import partial

import django
import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.test import TestCase
from django.utils import timezone

from task_coordinator import schedule
from task_coordinator.backend import TaskBackend
from task_coordinator.models import Job
from task_coordinator.testing import run_jobs, time_out
from tests.backend.conftest import tasks_setting
from tests.testapp import framework_tasks as tasks
from tests.testapp.framework_tasks import InvalidTask, Jam, exceptions, framework, signals
from tests.testapp.models import Note

pytestmark = pytest.mark.django_db


def finished(result, until=None):
    run_jobs(until, raise_errors=False)
    result.refresh()
    return result


@pytest.fixture
def heard():
    events = []

    def hear(sender, signal, task_result, **_):
        assert sender is TaskBackend
        events.append((signal, task_result.status, task_result.attempts, task_result.args))

    every = (signals.task_enqueued, signals.task_started, signals.task_finished)
    for signal in every:
        signal.connect(hear)
    yield events
    for signal in every:
        signal.disconnect(hear)


def test_backend_supports_every_feature():
    backend = framework.task_backends["default"]

    assert isinstance(backend, TaskBackend)
    assert framework.default_task_backend.supports_defer
    assert backend.supports_async_task and backend.supports_get_result and backend.supports_priority


def test_result_is_a_snapshot_until_it_is_refreshed():
    result = tasks.add.enqueue(40, b=2)
    run_jobs()

    assert (result.status, result.attempts, result.is_finished) == ("READY", 0, False)
    assert (result.args, result.kwargs, result.backend) == ([40], {"b": 2}, "default")
    assert (result.started_at, result.last_attempted_at, result.finished_at) == (None,) * 3
    with pytest.raises(ValueError, match="not finished"):
        _ = result.return_value

    result.refresh()

    assert (result.status, result.return_value, result.errors) == ("SUCCESSFUL", 42, [])
    assert result.attempts == len(result.worker_ids) == 1
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at


def test_task_sends_mail_only_when_it_is_run(settings, mailoutbox):
    settings.MAILERS = {"default": {"BACKEND": "django.core.mail.backends.locmem.EmailBackend"}}
    result = tasks.mail.enqueue(to=["user@example.com"])
    assert mailoutbox == []

    assert finished(result).return_value == 1
    assert mailoutbox[0].to == ["user@example.com"]


def test_result_is_found_by_its_id_as_it_was_enqueued():
    changed = tasks.add.using(priority=7, queue_name="mail", run_after=timezone.now())
    result = changed.enqueue(1)

    assert isinstance(result.id, str)
    assert tasks.add.get_result(result.id) == result
    assert framework.default_task_backend.get_result(result.id).task == changed
    assert (tasks.add.priority, tasks.add.queue_name) == (0, "default")
    with pytest.raises(exceptions.TaskResultMismatch):
        tasks.echo.get_result(result.id)


@pytest.mark.parametrize("result_id", ["999999", "", "abc", "-1", "9" * 30, "1\0", None])
def test_unknown_id_has_no_result(result_id):
    with pytest.raises(exceptions.TaskResultDoesNotExist):
        tasks.add.get_result(result_id)


def test_job_of_another_method_has_no_result(settings):
    settings.JOB_HANDLERS = {"echo": "tests.testapp.handlers.echo"}
    job = schedule("echo", {"task": tasks.add.module_path})

    with pytest.raises(exceptions.TaskResultDoesNotExist):
        tasks.add.get_result(str(job.pk))


def test_async_task_and_async_calls():
    Note.objects.create()
    result = async_to_sync(tasks.async_count.aenqueue)()
    run_jobs()

    async_to_sync(result.arefresh)()

    assert result.return_value == 1
    assert async_to_sync(tasks.async_count.aget_result)(result.id) == result


def test_higher_priority_goes_first_across_queues():
    low = tasks.add.using(priority=-100).enqueue(1)
    plain = tasks.add.enqueue(1)
    declared = tasks.echo.enqueue()
    high = tasks.add.using(priority=100, queue_name="mail").enqueue(1)

    assert [str(job.pk) for job in run_jobs()] == [high.id, declared.id, plain.id, low.id]


@pytest.mark.parametrize("use_tz", [True, False])
def test_deferred_task_waits_for_its_time(settings, use_tz):
    settings.USE_TZ = use_tz
    run_after = timezone.now() + timedelta(hours=1)
    result = tasks.add.using(run_after=run_after).enqueue(1)

    assert finished(result, "59min").status == "READY"
    assert finished(result, "1h").started_at >= run_after
    assert tasks.add.get_result(result.id).task.run_after == run_after


@pytest.mark.parametrize(
    "change", [{"priority": 101}, {"queue_name": "nope"}, {"run_after": datetime(2030, 1, 1)}]
)
def test_invalid_task_is_refused(change):
    with pytest.raises(InvalidTask):
        tasks.add.using(**change)


def test_context_tells_of_earlier_attempts(settings):
    settings.TASKS = tasks_setting(retries=2, backoff="1min")
    result = tasks.describe.enqueue(failures=2)

    assert (finished(result).status, result.attempts, len(result.errors)) == ("READY", 1, 1)
    assert finished(result, "5min").return_value == [3, result.id, "RUNNING", 2]
    assert [error.traceback.split()[-1] for error in result.errors] == ["1", "2"]
    assert result.last_attempted_at - result.started_at >= timedelta(minutes=2)
    assert Job.objects.get().progress["done"] == 1


def test_argument_that_is_not_json_is_refused():
    with pytest.raises(TypeError, match="datetime"):
        tasks.echo.enqueue(timezone.now())

    assert not Job.objects.exists()


def test_arguments_and_return_values_make_a_round_trip_through_json():
    assert finished(tasks.echo.enqueue({1: (b"a", 6.022e23)})).return_value == {
        "1": ["a", 6.022e23]
    }
    assert finished(tasks.index.enqueue(1)).return_value == {"1": 2}
    assert "unhashable" in finished(tasks.index.enqueue((1, 2))).errors[0].traceback
    assert finished(tasks.unstorable.enqueue()).errors[0].exception_class is TypeError


@pytest.mark.parametrize("atomic", [False, True])
def test_returning_success_false_is_no_failure(settings, atomic):
    settings.TASKS = tasks_setting(atomic=atomic)

    assert finished(tasks.write_note.enqueue("kept")).return_value == {"success": False}
    assert finished(tasks.write_note.enqueue("half", fail=True)).status == "FAILED"
    assert Note.objects.count() == (1 if atomic else 2)


@pytest.mark.parametrize(
    ("how", "kind"),
    [
        ("plain", ValueError),
        ("bare", Jam),
        ("lines", Jam),
        ("quoting", Jam),
        ("long", Jam),
        ("group", ExceptionGroup),
        ("exit", SystemExit),
    ],
)
def test_failure_keeps_the_class_and_the_traceback(how, kind):
    result = finished(tasks.throw.enqueue(how))

    [error] = result.errors
    assert (result.status, error.exception_class) == ("FAILED", kind)
    assert ", in throw\n" in error.traceback
    with pytest.raises(ValueError, match="failed"):
        _ = result.return_value


@pytest.mark.parametrize(
    ("end", "kind"), [(time_out, TimeoutError), (Job.cancel, asyncio.CancelledError)]
)
def test_task_that_times_out_or_is_cancelled_has_failed(heard, end, kind):
    result = tasks.add.enqueue(1)

    with TestCase.captureOnCommitCallbacks(execute=True):
        end(Job.objects.get())

    assert [error.exception_class for error in finished(result).errors] == [kind]
    assert [event[:2] for event in heard[1:]] == [(signals.task_finished, "FAILED")]


@pytest.mark.django_db(transaction=True)
def test_task_exists_only_if_its_transaction_commits():
    with transaction.atomic():
        undone = tasks.add.enqueue(1)
        transaction.set_rollback(True)
    with pytest.raises(exceptions.TaskResultDoesNotExist):
        undone.refresh()

    with transaction.atomic():
        note = Note.objects.create(text="seen")
        tasks.read_note.enqueue(note.pk)
        transaction.on_commit(partial(tasks.read_note.enqueue, pk=note.pk))

    assert [job.result for job in run_jobs()] == ["seen", "seen"]


def test_started_is_sent_for_each_attempt_and_finished_once(settings, heard):
    settings.TASKS = tasks_setting(retries=1, backoff="0s")

    finished(tasks.describe.enqueue(1))

    assert heard == [
        (signals.task_enqueued, "READY", 0, [1]),
        (signals.task_started, "RUNNING", 1, [1]),
        (signals.task_started, "RUNNING", 2, [1]),
        (signals.task_finished, "SUCCESSFUL", 2, [1]),
    ]


def test_finished_shows_the_arguments_as_they_were_enqueued(heard):
    finished(tasks.consume.enqueue([1, 2]))

    assert heard[-1] == (signals.task_finished, "SUCCESSFUL", 1, [[1, 2]])


def test_receiver_that_raises_does_not_fail_the_task():
    def receiver(**_):
        raise Jam

    signals.task_started.connect(receiver)
    result = finished(tasks.add.enqueue(1))
    signals.task_started.disconnect(receiver)

    assert result.status == "SUCCESSFUL"


def test_framework_logs_once_its_logger_is_configured(caplog):
    caplog.set_level(logging.INFO, signals.logger.name)

    finished(tasks.add.enqueue(1))

    assert "state=RUNNING" in caplog.text
    assert "state=SUCCESSFUL" in caplog.text


@pytest.mark.parametrize(("end", "kind"), [(None, ValueError), (time_out, TimeoutError)])
def test_finished_is_sent_while_the_tasks_exception_is_active(end, kind):
    active = []

    def receiver(**_):
        active.append(sys.exc_info()[0])

    signals.task_finished.connect(receiver)
    try:
        result = tasks.throw.enqueue("plain")
        if end:
            end(Job.objects.get())
        finished(result)
        finished(tasks.add.enqueue(1))
    finally:
        signals.task_finished.disconnect(receiver)

    assert active == [kind, None]


@pytest.mark.parametrize("task", [tasks.doubled, tasks.async_doubled])
def test_subclass_of_task_runs_through_its_own_call(task):
    assert finished(task.enqueue(21)).return_value == 42


def test_async_task_of_a_subclass_is_cancelled_at_its_timeout(site, ledger):
    site.configure(JOB_HANDLERS={}, TASKS=tasks_setting(timeout="300ms"))
    tasks.async_doubled.enqueue(21, seconds=3600)
    site.burst("--processes", "1")
    assert (Job.objects.get().status, ledger.count("ended")) == ("timed-out", 1)


@pytest.mark.skipif(django.VERSION < (6, 0), reason="The backport is the only framework")
def test_task_of_the_backport_gets_the_backports_signals_and_exceptions(heard):
    from django_tasks import exceptions, signals

    from tests.testapp.backport_tasks import describe

    events = []

    def hear(task_result, **_):
        events.append(task_result.status)

    for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
        signal.connect(hear)

    result = finished(describe.enqueue())

    assert result.return_value == [True, True]
    assert (events, heard) == (["READY", "RUNNING", "SUCCESSFUL"], [])
    with pytest.raises(exceptions.TaskResultDoesNotExist):
        describe.get_result("0")
    with pytest.raises(exceptions.InvalidTaskError):
        describe.using(queue_name="nope")
