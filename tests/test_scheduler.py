import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from asgiref.sync import async_to_sync
from django.db import DatabaseError, connection, transaction
from django.utils import timezone

from task_coordinator import Scheduler, aschedule, every, schedule, schedule_many
from task_coordinator.exceptions import InvalidParams, InvalidValue, UnknownMethod
from task_coordinator.models import Job
from tests.support import concurrently, handler, wait_for_status

pytestmark = pytest.mark.django_db(databases=["default", "other"])

LATER = datetime(2100, 1, 2, 3, 4, 5, 678901, ZoneInfo("Asia/Kolkata"))
SHOWN = ("id", "method", "params", "status", "priority", "run_at", "created_at", "timeout")


class ToOther:
    def db_for_write(self, model, **hints):
        return "other"


@pytest.fixture(params=["schedule", "aschedule", "schedule_many", "keyed"])
def add(request):
    """Each way in, as a function that returns one job."""
    return {
        "schedule": schedule,
        "aschedule": async_to_sync(aschedule),
        "schedule_many": lambda method, params=None, *args, **keywords: schedule_many(
            method, [params] * 2, *args, **keywords
        )[1],
        "keyed": lambda *args, **keywords: schedule(*args, idempotency_key="key", **keywords),
    }[request.param]


def stored(job):
    """The job's row, which the returned instance must match."""
    row = Job.objects.using(job.database).get(pk=job.pk)
    assert [getattr(job, name) for name in SHOWN] == [getattr(row, name) for name in SHOWN]
    return row


def test_job_is_due_now_by_default(add):
    job = stored(add("echo"))
    assert (job.status, job.params, job.attempt, job.priority) == ("ready", {}, 0, 0)
    assert job.run_at == job.created_at
    assert (job.started_at, job.finished_at, job.result, job.error) == (None, None, None, "")


def test_run_at_is_kept_to_the_microsecond(add):
    job = stored(add("echo", {}, LATER))
    assert (job.status, job.run_at) == ("scheduled", LATER)


def test_run_at_in_the_past_is_due(add):
    assert stored(add("echo", run_at=LATER.replace(year=2000))).status == "ready"


@pytest.mark.parametrize("delay", ["10 Min", timedelta(minutes=10)])
def test_delay_counts_from_the_call(add, delay):
    job = stored(add("echo", delay=delay))
    assert (job.status, job.run_at - job.created_at) == ("scheduled", timedelta(minutes=10))


@pytest.mark.postgres
def test_delay_in_days_is_elapsed_time_in_any_session_time_zone(add, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Europe/Berlin"
    # Whenever this runs, one of the two delays spans one clock change.
    for days in (100, 220):
        job = add("echo", delay=f"{days}d")
        with connection.cursor() as cursor:
            cursor.execute(
                "DELETE FROM task_coordinator_job WHERE id = %s"
                " RETURNING extract(epoch FROM run_at - created_at)",
                [job.pk],
            )
            assert cursor.fetchone()[0] == days * 86_400


@pytest.mark.parametrize(("given", "priority"), [(None, 7), (0, 0), (-100, -100), (100, 100)])
def test_priority_overrides_the_handlers(add, settings, given, priority):
    settings.JOB_HANDLERS = {"echo": handler("echo", priority=7)}
    assert stored(add("echo", priority=given)).priority == priority


def test_naive_run_at_is_local_time_without_use_tz(add, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Kolkata"
    naive = LATER.replace(tzinfo=None)
    with timezone.override("America/Lima"):
        job = stored(add("echo", run_at=naive))
    assert job.run_at == naive
    assert Job.objects.filter(pk=job.pk, run_at=LATER.astimezone(UTC)).exists()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"run_at": datetime(2100, 1, 1)}, "run_at: .* is naive"),
        ({"run_at": LATER.date()}, "run_at: .* is not a datetime"),
        ({"run_at": "10min"}, 'use delay="10min"'),
        ({"run_at": datetime.max.replace(tzinfo=UTC)}, "between the years"),
        ({"run_at": LATER, "delay": "1s"}, "not both"),
        ({"delay": 10}, "delay: 10 has no unit"),
        ({"delay": timedelta(seconds=-1)}, "negative"),
        ({"priority": 101}, "priority: 101 is not a whole number"),
        ({"priority": "high"}, "from -100 to 100"),
        ({"timeout": "0s"}, "timeout: .* longer than zero"),
        ({"expires": 5}, "expires: 5 has no unit"),
        ({"serial_key": ""}, "serial_key: a key is text"),
        ({"dedupe_key": "a\0"}, "NUL"),
        ({"after": ["first"]}, "after takes jobs or their ids"),
        ({"after": 2**62}, "There is no job"),
    ],
)
def test_refused_keyword_is_named_and_leaves_the_transaction_usable(keywords, message):
    with transaction.atomic():
        with pytest.raises(InvalidValue, match=message):
            schedule("echo", **keywords)
        with pytest.raises(InvalidValue, match=message):
            schedule_many("echo", [{}, {}], **keywords)
        assert not Job.objects.exists()


def test_unknown_method_and_keyword_are_answered_with_the_nearest(add):
    with pytest.raises(UnknownMethod, match='Did you mean "echo"'):
        add("Echo")
    with pytest.raises(TypeError, match='Did you mean "run_at"'):
        add("echo", runAt=LATER)


def test_missing_tables_are_answered_with_migrate():
    for call in (schedule, lambda name: every(name, interval="1s")):
        with pytest.raises(DatabaseError) as caught, transaction.atomic():
            for table in ("job", "intervallock"):
                connection.cursor().execute(
                    f"ALTER TABLE task_coordinator_{table} RENAME TO {table}"
                )
            call("echo")
        assert "manage.py migrate" in caught.value.__notes__[0]


def test_many_jobs_are_returned_in_order():
    jobs = schedule_many("echo", ({"n": n} for n in range(1200)))
    assert [job.params["n"] for job in jobs] == list(range(1200))
    rows = Job.objects.order_by("id").values_list("id", "params")
    assert list(rows) == [(job.pk, job.params) for job in jobs]
    assert schedule("echo").pk > jobs[-1].pk
    assert schedule_many("echo", []) == []


@pytest.mark.parametrize("lazily", [False, True])
def test_time_may_be_a_function_of_the_params_as_they_were_passed(lazily):
    def reusing_one_dict():
        params = {}
        for params["when"] in (LATER, None):
            yield params

    items = reusing_one_dict() if lazily else [{"when": LATER}, {"when": None}]
    later, now = map(stored, schedule_many("echo", items, lambda params: params["when"]))
    assert (later.run_at, later.status, now.status) == (LATER, "scheduled", "ready")


def test_many_jobs_are_added_all_or_not_at_all(transactional_db):
    def failing():
        yield from [{}] * 2000
        raise OSError

    with pytest.raises(OSError):
        schedule_many("echo", failing())
    with pytest.raises(InvalidValue):
        schedule_many("echo", [{"in": "1s"}, {"in": 1}], delay=lambda params: params["in"])
    with pytest.raises(InvalidParams, match="one dict a job"):
        schedule_many("echo", {"n": 1})
    assert not Job.objects.exists()


def test_scheduler_uses_its_own_database_or_the_routers(settings):
    own = stored(Scheduler(using="other").schedule("echo"))
    settings.DATABASE_ROUTERS = [ToOther()]
    routed = schedule("echo")
    assert list(Job.objects.using("other").order_by("id")) == [own, routed]
    assert not Job.objects.using("default").exists()
    with pytest.raises(InvalidValue, match='Did you mean "other"'):
        Scheduler(using="others")


def test_concurrent_coroutines_each_get_their_job():
    async def add_all():
        return await asyncio.gather(*(aschedule("echo", {"n": n}) for n in range(5)))

    assert [stored(job).params["n"] for job in async_to_sync(add_all)()] == list(range(5))


def test_job_exists_if_and_only_if_its_transaction_commits(transactional_db, add):
    with transaction.atomic():
        with suppress(OSError), transaction.atomic():
            add("echo", {"kept": False})
            raise OSError
        job = add("echo", {"kept": True})
        assert concurrently(Job.objects.count) == [0]
    assert Job.objects.filter(pk=job.pk).exists()
    assert all(job.params["kept"] for job in Job.objects.all())


def test_job_follows_a_transaction_that_is_managed_by_hand(transactional_db, add):
    transaction.set_autocommit(False)
    try:
        add("echo")
        transaction.rollback()
        assert not Job.objects.exists()
        job = add("echo")
        transaction.commit()
    finally:
        transaction.rollback()
        transaction.set_autocommit(True)
    assert stored(job)


def test_jobs_start_once_due_and_keep_their_own_timeout(site, ledger):
    site.configure(JOB_HANDLERS={"sleep": handler("sleep", timeout="100ms")})
    processor = site.start("--processes", "1")
    with suppress(OSError), transaction.atomic():
        schedule("sleep", {"seconds": 0})
        raise OSError
    unlimited = schedule("sleep", {"seconds": 0.3}, timeout=None)
    longer = schedule("sleep", {"seconds": 0.3}, delay="700ms", timeout="1min")
    limited = schedule("sleep", {}, timezone.now() + timedelta(seconds=1))
    for job, status in ((unlimited, "succeeded"), (longer, "succeeded"), (limited, "timed-out")):
        wait_for_status(job, status)
        assert job.started_at >= job.run_at
    assert ledger.wait("start", longer).time >= longer.run_at.timestamp()
    assert Job.objects.count() == 3
    assert processor.stop() == 0
