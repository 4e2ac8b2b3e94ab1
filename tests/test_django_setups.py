"""The same behaviour, however a site has set up Django and its databases."""

import time
import unittest
from datetime import datetime, timedelta
from operator import methodcaller
from zoneinfo import ZoneInfo

import pytest
from django.db import connection, transaction
from django.test import SimpleTestCase
from psycopg import IsolationLevel

from task_coordinator import Scheduler, every, schedule, schedule_many
from task_coordinator.models import Dependency, Job
from task_coordinator.testing import run_jobs
from tests.support import handler, wait_for_status, wait_until
from tests.support.postgres import Postgres
from tests.testapp.models import Note

SETUPS = "tests.testapp.setups"
HANDLERS = {
    "echo": handler("echo", retries=1),
    "async": handler("async_echo"),
    "flaky": handler("fail", retries=1, backoff="50ms"),
    "broken": handler("fail", handle_failure=f"{SETUPS}.read_relations"),
    "limited": handler("echo", concurrency=1, rate_limit="2/100ms"),
    "atomic": {"handle": f"{SETUPS}.write_and_report", "atomic": True},
    "relations": f"{SETUPS}.read_relations",
}

ONE_RESET_CONNECTION = {
    "min_size": 1,
    "max_size": 1,
    "reset": methodcaller("execute", "DISCARD ALL"),
}

two_databases = pytest.mark.django_db(transaction=True, databases=["default", "other"])


def use_every_feature(site, scheduler=None, *flags):
    """Schedules and controls jobs from this process, and has a real processor run them."""
    scheduler = scheduler or Scheduler()
    add = scheduler.schedule
    site.configure(JOB_HANDLERS=HANDLERS)
    with transaction.atomic(scheduler.database):
        jobs = scheduler.schedule_many("echo", [{"n": "100%s"}] * 30)
        jobs += scheduler.schedule_many("limited", [{}] * 3)
        jobs += scheduler.schedule_many("async", [{}] * 2, serial_key="k", timeout="1h")
        jobs += [
            add("flaky", {"times": 1}),
            add("atomic"),
            add("echo", delay="100ms", expires="1h"),
        ]
    jobs += [add("echo", idempotency_key="once"), add("echo", dedupe_key="one", delay="1h")]
    assert [add("echo", idempotency_key="once"), add("echo", dedupe_key="one")] == jobs[-2:]
    jobs += [add("echo", delay="1h"), add("echo")]
    jobs[-2].reschedule()
    jobs[-1].cancel()
    jobs[-1].retry()
    broken = add("broken")
    last = add("relations", after=jobs, after_finished=broken)
    scheduler.every("often", "relations", interval="200ms")
    stored = Job.objects.using(scheduler.database).filter(status="succeeded")

    processor = site.start("--processes", "1", "--concurrency", "2", *flags)

    assert last.wait("30s").result["dependencies"] == ["succeeded"] * len(jobs) + ["failed"]
    follow_up = wait_until(stored.filter(method="broken:failure").first)
    assert follow_up.result["original"] == "failed"
    assert wait_until(stored.exclude(tick=None).first).result["schedule"] == "often"
    assert jobs[0].wait("1s").result == {"n": "100%s"}
    assert processor.stop() == 0
    assert processor.output.count("Traceback") == processor.output.count("Error: Out of paper")


@pytest.fixture
def database_options(site, monkeypatch):
    """Sets OPTIONS of the default database, here and for the site's processes."""

    def configure(**options):
        connection.close()
        monkeypatch.setitem(connection.settings_dict, "OPTIONS", options)

    yield configure
    connection.close()


@pytest.mark.django_db(transaction=True)
def test_job_of_an_atomic_request_exists_only_if_the_request_succeeds(
    client, settings, monkeypatch
):
    settings.ROOT_URLCONF = SETUPS
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)

    with pytest.raises(RuntimeError, match="Card declined"):
        client.get("/order/?fail")
    assert not Job.objects.exists()
    client.get("/order/")

    assert len(run_jobs()) == Note.objects.count() == 1


@two_databases
def test_router_may_keep_jobs_on_a_second_database_with_a_replica(site):
    site.configure(DATABASE_ROUTERS=[f"{SETUPS}.JobsElsewhere"])

    use_every_feature(site)

    assert not Job.objects.using("default").exists()
    assert Note.objects.using("default").count() == 1


@two_databases
def test_processor_serves_only_the_database_that_it_is_given(site):
    untouched = schedule("echo")

    use_every_feature(site, Scheduler(using="other"), "--database", "other")

    assert list(Job.objects.values_list("id", "status")) == [(untouched.pk, "ready")]


@pytest.mark.postgres
@pytest.mark.slow
def test_jobs_can_be_spread_over_two_servers(site):
    with Postgres() as second:
        site.configure(
            DATABASES={
                "default": site.database(),
                "other": site.database(PORT=second.port, NAME="postgres"),
            }
        )
        refusal = site.manage("runprocessor", "--database", "other")
        assert "manage.py migrate --database other" in refusal.output
        assert site.manage("migrate", "task_coordinator", "--database", "other").returncode == 0
        for alias in ("default", "other"):
            site.start("--processes", "1", "--database", alias)

        script = site.python("""
            from task_coordinator import Scheduler
            jobs = [Scheduler(using=a).schedule("echo", {"on": a}) for a in ("default", "other")]
            print([job.wait("30s").result["on"] for job in jobs])
        """)

        script.wait_for_output("['default', 'other']", 60)
        assert Job.objects.count() == 1


def test_without_time_zone_support_times_are_local_and_naive(site):
    site.configure(USE_TZ=False, TIME_ZONE="Pacific/Auckland")
    now = datetime.now(ZoneInfo("Pacific/Auckland")).replace(tzinfo=None)
    later = schedule("echo", run_at=now + timedelta(hours=2))
    daily = every("daily", "echo", cron="30 9 * * *")
    daily.pause()

    use_every_feature(site)

    later.refresh_from_db()
    assert (later.status, later.run_at) == ("scheduled", now + timedelta(hours=2))
    assert (daily.next_run_at.hour, daily.next_run_at.minute) == (9, 30)
    for job in Job.objects.exclude(finished_at=None):
        assert now <= job.created_at <= job.finished_at <= now + timedelta(minutes=5)


@pytest.mark.postgres
def test_server_side_binding(site, database_options):
    database_options(server_side_binding=True)

    use_every_feature(site)


@pytest.mark.postgres
@pytest.mark.parametrize(
    "level",
    [
        IsolationLevel.REPEATABLE_READ,
        pytest.param(IsolationLevel.SERIALIZABLE, marks=pytest.mark.slow),
    ],
    ids=lambda level: level.name,
)
def test_stricter_isolation_level(site, database_options, level):
    database_options(isolation_level=level)

    use_every_feature(site)


@pytest.mark.postgres
@pytest.mark.parametrize(
    ("options", "level"),
    [
        ({"isolation_level": IsolationLevel.REPEATABLE_READ}, "repeatable read"),
        ({"options": "-c default_transaction_isolation=serializable"}, "serializable"),
    ],
    ids=["in Django", "on the server"],
)
def test_atomic_handler_with_a_snapshot_commits_despite_progress_and_dependants(
    site, ledger, database_options, options, level
):
    database_options(**options)
    site.configure(JOB_HANDLERS=HANDLERS)
    job = schedule("atomic", {"gate": "gate"})
    site.start("--processes", "1", "--concurrency", "2")
    ledger.wait("reported", job)
    dependant = schedule("echo", after=job)
    wait_until(Dependency.objects.filter(state="waiting").exists)
    schedule("echo").wait("30s")  # A round of the dispatcher, which saves any progress.

    ledger.open_gate()

    assert (job.wait("30s").error, job.result, job.progress["done"]) == ("", level, 1)
    assert Note.objects.count() == 1
    wait_for_status(dependant, "succeeded")


@pytest.mark.parametrize(
    "count",
    [
        300,
        pytest.param(
            100_000, marks=[pytest.mark.slow, pytest.mark.postgres, pytest.mark.timeout(300)]
        ),
    ],
)
def test_memory_stays_flat_under_debug(site, count):
    site.configure(DEBUG=True, JOB_HANDLERS={"query": {"handle": f"{SETUPS}.query", "retries": 1}})
    jobs = schedule_many("query", ({"weigh": n in (count // 10, count - 1)} for n in range(count)))

    site.burst("--processes", "1", timeout=280)

    (before, _), (after, logged) = (jobs[n].wait("1s").result for n in (count // 10, -1))
    assert logged == 1
    assert after - before < 10_000_000


@pytest.mark.sqlite
@pytest.mark.parametrize("field", ["AutoField", "SmallAutoField"])
def test_default_auto_field_calls_for_no_migration(site, field):
    process = site.manage(
        *("makemigrations", "task_coordinator", "--check", "--dry-run"),
        settings={"DEFAULT_AUTO_FIELD": f"django.db.models.{field}"},
    )

    assert process.returncode == 0, process.output


@pytest.mark.parametrize("runner", ["runprocessor", "embedded"])
def test_handlers_run_in_autocommit_though_the_site_does_not(site, runner):
    handlers = {
        "sync": handler("write_note"),
        "atomic": handler("write_note", atomic=True),
        "async": f"{SETUPS}.async_write",
        **({"thread": f"{SETUPS}.write_on_a_thread"} if runner == "runprocessor" else {}),
    }
    databases = {"default": site.database(AUTOCOMMIT=False)}
    site.configure(JOB_HANDLERS=handlers, DATABASES=databases)
    jobs = [schedule(method) for method in [*handlers] * 2]

    if runner == "embedded":
        site.python(
            "import task_coordinator, time\ntask_coordinator.Processor().start()\ntime.sleep(60)"
        )
    else:
        site.start("--processes", "1")

    assert {job.wait("30s").status for job in jobs} == {"succeeded"}
    assert sorted(Note.objects.values_list("job_id", flat=True)) == [job.pk for job in jobs]


@pytest.mark.postgres
def test_commit_by_hand_wakes_a_processor(site):
    site.configure(TASK_COORDINATOR={"POLL_INTERVAL": "1h"})
    site.start("--processes", "1")
    schedule("echo").wait("30s")
    time.sleep(0.3)  # A worker looks once more, 100 ms after its last claim.

    transaction.set_autocommit(False)
    try:
        jobs = [schedule("echo"), *schedule_many("echo", [{}] * 2)]
        transaction.commit()
    finally:
        transaction.set_autocommit(True)
    wait_for_status(jobs[-1], "succeeded", timeout=10)


def test_simple_test_case_cannot_schedule_on_a_connection_that_is_open(transactional_db):
    schedule("echo")

    class WithoutDatabase(SimpleTestCase):
        def runTest(self):
            for keywords in ({}, {"idempotency_key": "k"}, {"dedupe_key": "k"}):
                with self.assertRaisesMessage(AssertionError, "not allowed in SimpleTestCase"):
                    schedule("echo", **keywords)

    result = unittest.TestSuite([WithoutDatabase()]).run(unittest.TestResult())

    assert (result.testsRun, result.failures, result.errors) == (1, [], [])
    assert Job.objects.count() == 1


@pytest.mark.postgres
def test_pool_that_discards_all_session_state(site):
    script = site.python(
        """
        from django.db import connection, transaction
        from task_coordinator import schedule
        for _ in range(6):
            with transaction.atomic():
                schedule("echo")
            schedule("echo")
            connection.close()
        connection.close_pool()
        """,
        settings={"DATABASES": {"default": site.database(OPTIONS={"pool": ONE_RESET_CONNECTION})}},
    )
    assert (script.wait(), Job.objects.count()) == (0, 12)


@pytest.mark.postgres
@pytest.mark.parametrize("statement", ["DISCARD ALL", "DO $$ BEGIN DEALLOCATE ALL; END $$"])
def test_site_may_drop_the_prepared_statements_of_its_connection(transactional_db, statement):
    connection.close()
    schedule("echo"), schedule("echo")
    connection.cursor().execute(statement)
    schedule("echo")
    assert Job.objects.count() == 3


@pytest.mark.postgres
def test_pool_option_that_is_false_is_no_pool(site, database_options):
    database_options(pool=False)
    site.configure(JOB_HANDLERS={"report": f"{SETUPS}.report_session"})
    jobs = schedule_many("report", [{}] * 3)
    site.burst("--processes", "1")
    assert len({job.wait("1s").result for job in jobs}) == 1


@pytest.mark.postgres
def test_router_can_keep_every_migration_off_a_database(site, postgres):
    postgres.create_database("elsewhere")
    settings = {
        "DATABASES": {"default": site.database(NAME="elsewhere")},
        "DATABASE_ROUTERS": [f"{SETUPS}.NoCoordinatorHere"],
    }
    process = site.manage("migrate", "task_coordinator", settings=settings)
    assert process.returncode == 0, process.output


def test_api_says_so_if_the_app_is_not_installed(site):
    script = site.python("from task_coordinator import schedule", settings={"INSTALLED_APPS": []})
    script.wait()
    assert 'Add "task_coordinator" to INSTALLED_APPS' in script.output


@pytest.mark.sqlite
def test_sqlite_works_on_a_host_without_libpq(site):
    site.write_module("psycopg", "raise ImportError('no pq wrapper available')")
    site.write_module("plain", "def handle(job):\n    return 7")
    site.configure(JOB_HANDLERS={"plain": "plain.handle"})
    script = site.python("import task_coordinator.testing\ntask_coordinator.schedule('plain')")
    assert script.wait() == 0

    site.burst("--processes", "1")

    assert Job.objects.get().result == 7
    assert site.manage("jobstatus").returncode == 0
