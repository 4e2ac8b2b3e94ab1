from datetime import timedelta

import pytest
from django.core import serializers
from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from task_coordinator import Scheduler, every
from task_coordinator.exceptions import InvalidTransition, InvalidValue
from task_coordinator.models import IntervalLock, Job
from task_coordinator.values.recurrence import EPOCH
from tests.support import concurrently
from tests.support.factories import IntervalLockFactory, JobFactory

pytestmark = pytest.mark.django_db

HOUR = timedelta(hours=1)


def overdue(schedule):
    IntervalLock.objects.filter(pk=schedule.pk).update(next_run_at=EPOCH)
    schedule.refresh_from_db()
    return schedule


def test_new_schedule_starts_at_its_next_tick_and_is_named_for_its_method():
    before = timezone.now()
    schedule = every("echo", interval="1h", offset="5min")
    assert before < schedule.next_run_at <= timezone.now() + HOUR
    assert f"{schedule.next_run_at:%M:%S.%f}" == "05:00.000000"
    assert (schedule.method, schedule.params, schedule.catch_up) == ("echo", {}, "latest")
    assert not Job.objects.exists()


def test_same_definition_again_keeps_a_missed_tick():
    arguments = ("report", "echo", {"b": 6.022e23, "a": (1,)})
    overdue(every(*arguments, cron="@daily"))
    assert every(*arguments, cron=" @daily").next_run_at == EPOCH


@pytest.mark.parametrize("change", [{"interval": "2h"}, {"params": {"on": True}}, {"priority": 1}])
def test_changed_schedule_starts_at_its_next_tick_and_keeps_its_pause_and_skips(change):
    definition = {"params": {"on": 1}, "interval": "1h"}
    old = overdue(every("echo", **definition))
    old.skip(3)
    old.pause()
    new = every("echo", **definition | change)
    assert (new.pk, new.paused, new.skips_left) == (old.pk, True, 3)
    assert new.next_run_at > timezone.now() - HOUR


def test_schedule_can_change_its_kind():
    every("echo", interval="1h", offset="1s")
    schedule = every("echo", cron="@yearly")
    assert (schedule.interval, schedule.offset, schedule.next_run_at.day) == (None, None, 1)


def test_racing_calls_leave_one_row(transactional_db):
    rows = concurrently(*[lambda: every("echo", interval="1h")] * 6)
    assert set(rows) == {IntervalLock.objects.get()}


@pytest.mark.django_db(databases=["default", "other"])
def test_schedule_stays_with_its_schedulers_database():
    schedule = Scheduler("other").every("echo", interval="1h")
    schedule.pause()
    assert schedule.run_now() == Job.objects.using("other").get()
    assert not IntervalLock.objects.exists()


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ({}, "give one of"),
        ({"interval": HOUR, "cron": "@daily"}, "only one of"),
        ({"interval": timedelta(milliseconds=99)}, "least allowed is 100ms"),
        ({"interval": 5}, "has no unit"),
        ({"cron": "0 0 30 feb *"}, "impossible day"),
        ({"cron": "@daily", "timezone": "Berlin"}, "unknown time zone"),
        ({"cron": "@daily", "offset": HOUR}, "goes only with"),
        ({"interval": HOUR, "timezone": "UTC"}, "goes only with"),
        ({"interval": HOUR, "catch_up": "last"}, 'Did you mean "latest"'),
        ({"interval": HOUR, "method": "ecco"}, 'Did you mean "echo"'),
        ({"interval": HOUR, "params": {"a": {1}}}, "is a set"),
    ],
)
def test_every_and_full_clean_name_the_schedule_and_the_cause(definition, cause):
    definition = {"name": "report", "method": "echo", **definition}
    for call in (lambda: every(**definition), IntervalLock(**definition).full_clean):
        with pytest.raises(ValidationError) as caught:
            call()
        [message] = caught.value.messages
        assert message.startswith('Schedule "report"')
        assert cause in message
    assert not IntervalLock.objects.exists()


def test_name_from_the_settings_is_refused(settings):
    settings.JOB_SCHEDULES = {"echo": {"interval": "1h"}}
    with pytest.raises(ValidationError, match="is in JOB_SCHEDULES"):
        every("echo", interval="2h")
    with pytest.raises(ValidationError, match="is in JOB_SCHEDULES"):
        IntervalLock(name="echo", interval=HOUR).full_clean()


def test_row_that_is_saved_as_a_model_follows_the_same_rules():
    schedule = IntervalLock.objects.create(name="echo", interval="1000d")
    assert (schedule.method, (schedule.next_run_at - EPOCH).days % 1000) == ("echo", 0)
    assert schedule.next_run_at > timezone.now()
    overdue(schedule).save()
    assert IntervalLock.objects.get().next_run_at == EPOCH
    schedule.interval = "1h"
    schedule.save()
    assert abs(IntervalLock.objects.get().next_run_at - timezone.now()) <= HOUR


def test_schedule_survives_dumpdata_and_loaddata():
    every("echo", interval="1d 1.5s", timeout=None)
    before = IntervalLock.objects.values().get()
    dump = serializers.serialize("json", IntervalLock.objects.all())
    IntervalLock.objects.all().delete()
    next(serializers.deserialize("json", dump)).save()
    assert IntervalLock.objects.values().get() == before


def test_resumed_schedule_starts_at_its_next_tick_and_another_keeps_its_missed_one():
    schedule = overdue(every("echo", interval="1h", catch_up="all"))
    schedule.resume()
    assert schedule.next_run_at == EPOCH
    schedule.pause()
    before = timezone.now()
    schedule.resume()
    assert (schedule.paused, schedule.next_run_at > before) == (False, True)


def test_run_now_adds_a_run_unless_one_is_unfinished():
    schedule = every("echo", params={"n": 1}, cron="@yearly")
    job = schedule.run_now()
    assert (job.interval_lock, job.params, job.status) == (schedule, {"n": 1}, "ready")
    with pytest.raises(InvalidTransition, match="unfinished run"):
        schedule.run_now()
    job.cancel()
    assert schedule.run_now() != job
    assert IntervalLock.objects.get().next_run_at == schedule.next_run_at


def test_racing_run_now_adds_one_run(transactional_db):
    def run_now():
        try:
            return IntervalLock.objects.get().run_now()
        except InvalidTransition:
            return None

    every("echo", cron="@yearly")
    assert list(filter(None, concurrently(*[run_now] * 6))) == [Job.objects.get()]


def test_backoff_grows_to_its_cap_until_a_run_succeeds_without_it():
    schedule = IntervalLockFactory()

    def back_off(**keywords):
        schedule.backoff(**keywords)
        return schedule.skips_left

    def run(status, started_at):
        JobFactory(interval_lock=schedule, tick=started_at, status=status, started_at=started_at)

    assert [back_off(), back_off(), back_off(factor=3), back_off(factor=1.5)] == [1, 2, 6, 9]
    run("succeeded", started_at=schedule.backed_off_at - HOUR)
    run("failed", started_at=timezone.now())
    assert [back_off() for _ in range(4)] == [18, 36, 64, 64]
    run("succeeded", started_at=timezone.now())
    assert [back_off(), back_off()] == [1, 2]


def test_refused_calls_leave_the_transaction_usable():
    schedule = IntervalLockFactory(cron="nonsense", params=[], paused=True)
    calls = (lambda: schedule.skip(-1), lambda: schedule.backoff(0), schedule.resume)
    with transaction.atomic():
        for call in (*calls, schedule.run_now):
            with pytest.raises(InvalidValue):
                call()
        assert IntervalLock.objects.get().paused


def test_queryset_deletes_only_its_own_schedules_and_leaves_their_runs():
    gone, kept = (IntervalLockFactory().run_now() for _ in range(2))
    assert IntervalLock.objects.filter(pk=gone.interval_lock_id).delete()[0] == 1
    owners = Job.objects.order_by("id").values_list("interval_lock", flat=True)
    assert list(owners) == [None, kept.interval_lock_id]


def test_deleted_schedule_leaves_its_runs_and_refuses_further_calls():
    schedule = every("echo", interval="1h")
    job = schedule.run_now()
    assert schedule.delete() == (1, {"task_coordinator.IntervalLock": 1})
    job.refresh_from_db()
    assert (job.status, job.interval_lock) == ("ready", None)
    for call in (schedule.pause, schedule.run_now):
        with pytest.raises(InvalidTransition, match="deleted"):
            call()
