"""What a tick does, at instants that the test chooses."""

from datetime import UTC, datetime, timedelta

import pytest
from django.db import connection

from task_coordinator import every
from task_coordinator.models import IntervalLock, Job
from task_coordinator.processor.upkeep.timekeeping import Ticker
from task_coordinator.store.schedules import ticks
from task_coordinator.values import instants
from task_coordinator.values.durations import NO_LIMIT
from tests.support import concurrently, handler, wait_until
from tests.support.factories import IntervalLockFactory, JobFactory

pytestmark = pytest.mark.django_db

START = datetime(2025, 1, 1, tzinfo=UTC)
SECOND, MINUTE = timedelta(seconds=1), timedelta(minutes=1)


def due_at_start(**fields):
    return IntervalLockFactory(**{"next_run_at": START, **fields})


def tick(minutes, finish=True):
    """Tick so many minutes after START, and return the minutes of the ticks that made jobs."""
    made = []
    while True:
        before = list(Job.objects.values_list("id", flat=True))
        if not ticks.tick("default", START + minutes * MINUTE, set()):
            return made
        for job in Job.objects.exclude(id__in=before):
            made.append((instants.aware(job.tick) - START) / MINUTE)
        if finish:
            finish_runs()


def finish_runs():
    Job.objects.filter(finished_at=None).update(status="succeeded", finished_at=START)


def test_tick_makes_one_ordinary_job_and_advances_the_schedule():
    schedule = due_at_start(params={"n": 6.022e23})
    assert tick(-0.0001) == []
    assert tick(0, finish=False) == [0]
    job = Job.objects.get()
    assert (job.method, job.params, job.status) == ("echo", {"n": 6.022e23}, "ready")
    assert (job.interval_lock, job.tick, job.run_at) == (schedule, START, START)
    assert job.interval_lock.next_run_at == START + MINUTE


def test_advancing_and_adding_are_one_transaction(transactional_db):
    def refuse_jobs(execute, statement, *args):
        if statement.startswith("INSERT INTO task_coordinator_job"):
            raise OSError
        return execute(statement, *args)

    due_at_start()
    with connection.execute_wrapper(refuse_jobs), pytest.raises(OSError):
        tick(0)
    assert tick(0) == [0]


def test_tick_makes_no_second_job_even_if_its_schedule_is_put_back():
    due_at_start()
    tick(0)
    IntervalLock.objects.update(next_run_at=START)
    assert tick(0) == []


def test_eight_connections_that_race_200_ticks_make_one_job_for_each(transactional_db):
    def race():
        for minute in range(10):
            now = START + minute * MINUTE
            while (due := ticks.look("default", ()).at) and due <= now:
                ticks.tick("default", now, set())
            finish_runs()

    for _ in range(20):
        due_at_start(catch_up="all")
    concurrently(*[race] * 8)
    tick(9)
    made = sorted(Job.objects.values_list("tick", flat=True))
    assert made == [START + minute * MINUTE for minute in range(10) for _ in range(20)]


def test_schedule_overrides_the_handlers_timeout_and_priority(settings):
    settings.JOB_HANDLERS = {"echo": handler("echo", priority=5)}
    due_at_start(), due_at_start(priority=0, timeout=MINUTE), due_at_start(timeout=NO_LIMIT)
    tick(0)
    runs = Job.objects.order_by("interval_lock").values_list("priority", "timeout")
    assert list(runs) == [(5, None), (0, MINUTE), (5, NO_LIMIT)]


@pytest.mark.parametrize("status", ["ready", "running", "scheduled"])
def test_tick_during_an_unfinished_run_is_skipped_and_counted(status):
    schedule = due_at_start()
    tick(0, finish=False)
    Job.objects.update(status=status)
    assert tick(1, finish=False) + tick(2) + tick(3) == [3]
    schedule.refresh_from_db()
    assert schedule.skipped == 2


@pytest.mark.parametrize("rule", [{}, {"interval": None, "cron": "* * * * *"}])
@pytest.mark.parametrize(
    ("policy", "just_late", "long_down"),
    [("latest", [0], [100]), ("none", [0], []), ("all", [0], [*range(1, 101)])],
)
def test_missed_ticks_run_as_catch_up_says(rule, policy, just_late, long_down):
    due_at_start(catch_up=policy, **rule)
    assert tick(11 / 60) == just_late
    assert tick(100.5) == long_down
    assert tick(101) == [101]


def test_under_all_a_tick_waits_for_the_last_run_and_is_never_skipped():
    schedule = due_at_start(catch_up="all")
    assert tick(2, finish=False) == [0]
    finish_runs()
    assert tick(2) == [1, 2]
    schedule.refresh_from_db()
    assert schedule.skipped == 0


@pytest.mark.parametrize("policy", ["latest", "none", "all"])
def test_time_that_was_set_by_hand_is_a_tick_and_the_next_is_on_the_grid(policy):
    due_at_start(next_run_at=START + MINUTE / 2, catch_up=policy)
    assert tick(0.6) + tick(1) == [0.5, 1]


@pytest.mark.postgres
def test_under_all_no_tick_is_lost_to_a_run_that_commits_while_the_schedule_is_locked():
    def add_a_run_unseen(execute, statement, *args):
        result = execute(statement, *args)
        if "SKIP LOCKED" in statement:
            JobFactory(interval_lock=schedule, tick=START - MINUTE)
        return result

    schedule = due_at_start(catch_up="all")
    with connection.execute_wrapper(add_a_run_unseen):
        ticks.tick("default", START, set())
    finish_runs()
    assert tick(0) == [0]


def test_years_of_missed_ticks_make_one_run():
    due_at_start(interval=SECOND / 10)
    assert tick(5_000_000) == [5_000_000]


def test_skip_passes_over_the_next_ticks_and_zero_clears_it():
    schedule = due_at_start()
    schedule.skip(2)
    assert [tick(minute) for minute in range(3)] == [[], [], [2]]
    schedule.skip(5)
    schedule.skip(0)
    assert tick(3) == [3]
    assert schedule.skipped == 2


def test_paused_schedule_does_not_tick():
    due_at_start().pause()
    assert tick(5) == []


@pytest.mark.parametrize("use_tz", [True, False])
def test_every_tick_of_a_repeated_hour_is_kept_apart(settings, use_tz):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Europe/Berlin"
    # 02:00 in Berlin, for the first of two times.
    minutes = (datetime(2025, 10, 26, tzinfo=UTC) - START) // MINUTE
    for rule in ({"interval": 30 * MINUTE}, {"interval": None, "cron": "*/30 * * * *"}):
        schedule = due_at_start(next_run_at=START + minutes * MINUTE, **rule)
        for minute in range(minutes, minutes + 150, 30):
            assert tick(minute) == [minute]
        schedule.delete()


def test_cron_follows_the_sites_time_zone_unless_it_names_one(settings):
    settings.TIME_ZONE = "Asia/Kolkata"
    assert f"{every('a', 'echo', cron='0 9 * * *').next_run_at:%H:%M}" == "03:30"
    tokyo = every("b", "echo", cron="0 9 * * *", timezone="Asia/Tokyo")
    assert f"{tokyo.next_run_at:%H:%M}" == "00:00"


@pytest.mark.parametrize(
    "corruption",
    [
        {"interval": None, "cron": "0 0 31 2 *"},
        {"interval": None, "cron": "@daily", "timezone": "Mars/Olympus"},
        {"interval": None},
        {"cron": "@daily"},
        {"interval": -MINUTE},
        {"offset": timedelta(days=9_000_000)},
        {"params": [1]},
        {"method": "broken"},
    ],
)
def test_corrupt_row_is_reported_and_stops_no_other(settings, caplog, corruption):
    settings.JOB_HANDLERS = {"echo": handler("echo"), "broken": handler("missing")}
    bad, good = due_at_start(name="bad"), due_at_start()
    IntervalLock.objects.filter(pk=bad.pk).update(**corruption)
    ignored = set()
    ticks.tick("default", START, ignored)
    assert Job.objects.get().interval_lock == good
    assert 'The schedule "bad" cannot tick' in caplog.text
    assert ticks.look("default", ignored).at == START + MINUTE


@pytest.mark.postgres
def test_time_that_python_cannot_read_stops_no_other():
    due_at_start()
    connection.cursor().execute(
        "UPDATE task_coordinator_intervallock SET next_run_at = '-infinity'"
    )
    due_at_start()
    assert ticks.look("default", ()).at == START
    assert tick(0) == [0]


def test_schedules_that_this_process_does_not_know_are_left_as_they_are():
    due_at_start(method="newer"), due_at_start(declared_by=1)
    ticks.tick("default", START, set())
    assert not Job.objects.exists()
    assert list(IntervalLock.objects.values_list("next_run_at", "skipped")) == [(START, 0)] * 2


@pytest.mark.postgres
@pytest.mark.parametrize("time", ["infinity", "-infinity"])
def test_time_that_python_cannot_read_is_logged_and_stops_no_processor(time, settings, caplog):
    settings.JOB_SCHEDULES = {"odd": {"method": "echo", "interval": "1min"}}
    settings.TASK_COORDINATOR = {"LEASE": "500ms"}
    due_at_start(name="odd")
    connection.cursor().execute("UPDATE task_coordinator_intervallock SET next_run_at = %s", [time])
    sound = due_at_start(interval=1000 * MINUTE)
    ticker = Ticker("default", 1, only_once=False)
    wait_until(lambda: ticker.step() and '"odd" cannot tick: its next_run_at' in caplog.text)
    assert {job.interval_lock_id for job in Job.objects.all()} == {sound.pk}


def test_saving_a_stale_copy_undoes_no_tick_pause_or_skip():
    stale = due_at_start(catch_up="all")
    tick(2)
    fresh = IntervalLock.objects.get()
    fresh.pause()
    fresh.skip(3)
    stale.save()
    standing = IntervalLock.objects.values_list("next_run_at", "paused", "skips_left")
    assert standing.get() == (START + 3 * MINUTE, True, 3)
    fresh.paused, fresh.next_run_at = False, START
    fresh.save()
    assert standing.get() == (START, False, 3)


def test_schedule_that_is_changed_by_update_or_create_starts_at_its_next_tick():
    name = due_at_start().name
    IntervalLock.objects.update_or_create(name=name, defaults={"interval": MINUTE})
    assert IntervalLock.objects.get().next_run_at == START
    IntervalLock.objects.update_or_create(name=name, defaults={"interval": 1000 * MINUTE})
    assert IntervalLock.objects.get().next_run_at > START + 1000 * MINUTE
