from datetime import timedelta
from functools import partial

import pytest

from task_coordinator import Scheduler, schedule, schedule_many
from task_coordinator.exceptions import UnknownMethod
from task_coordinator.models import Job, RateUse
from tests.support import concurrently, handler

from .driver import Driver, statuses


@pytest.fixture
def limit(settings):
    def configure(jobs=20, **options):
        settings.JOB_HANDLERS = {"echo": handler("echo", **options), "free": handler("echo")}
        return schedule_many("echo", [{}] * jobs)

    return configure


def test_concurrency_counts_the_jobs_of_all_processors(driver, limit):
    limit(concurrency=3)
    other = Driver()
    claims = driver.claim(most=2)
    assert [len(other.claim()), len(other.claim())] == [1, 0]
    driver.end(claims[:1], "failed", delay=timedelta(hours=1))
    assert len(other.claim()) == 1


def test_job_that_is_being_stopped_still_counts(driver, limit):
    limit(concurrency=1)
    [claim] = driver.claim()
    Job.objects.get(pk=claim.id).cancel()
    assert driver.claim() == []


def test_rate_limit_is_a_sliding_window_and_tells_when_it_has_room(driver, limit):
    limit(rate_limit="5/10min")
    assert len(driver.claim(most=2)) == 2
    driver.skip(minutes=6)
    assert len(driver.claim()) == 3
    assert driver.request("echo").full.retry_in == pytest.approx(240, abs=30)
    driver.skip(minutes=4)
    assert [len(driver.claim()), len(driver.claim())] == [2, 0]
    driver.skip(minutes=6)
    assert len(driver.claim()) == 3


def test_rate_limit_counts_retries_and_outlives_its_jobs(driver, limit):
    limit(jobs=1, rate_limit="2/h")
    assert [len(driver.run(kind="failed", delay=timedelta(0))) for _ in range(3)] == [1, 1, 0]
    Job.objects.all().delete()
    schedule("echo")
    driver.prune()
    assert driver.claim() == []


def test_rate_limit_holds_when_the_clock_is_put_back(driver, limit):
    limit(rate_limit="3/h")
    with Driver() as ahead:
        ahead.skip(minutes=10)
        ahead.claim(most=1)
    assert [len(driver.claim(most=1)) for _ in range(4)] == [1, 1, 0, 0]


def test_old_claims_are_forgotten(driver, limit):
    limit(rate_limit="3/min")
    driver.claim()
    driver.skip(minutes=5)
    driver.prune()
    assert not RateUse.objects.exists()
    assert len(driver.claim()) == 3


def test_the_tighter_of_two_limits_decides(driver, limit):
    limit(concurrency=2, rate_limit="3/h")
    assert [len(driver.run()) for _ in range(3)] == [2, 1, 0]


@pytest.mark.parametrize("options", [{"concurrency": 1}, {"rate_limit": "1/h"}])
def test_eight_claims_released_at_once_take_one_job(transactional_db, limit, options):
    limit(**options)
    rounds = concurrently(*(partial(Driver().request, "echo", 4) for _ in range(8)))
    assert sum(len(done.claims) for done in rounds) == 1


def test_paused_method_is_not_claimed_until_it_is_resumed(driver, limit):
    [job], free = limit(jobs=1), schedule("free")
    for _ in range(2):
        Scheduler().pause("echo")
    assert [driver.run(), driver.run("free")] == [[], [free.pk]]
    for _ in range(2):
        Scheduler().resume("echo")
    assert driver.run() == [job.pk]


@pytest.mark.parametrize("action", ["pause", "resume"])
def test_mistyped_method_is_not_paused_in_silence(db, action):
    with pytest.raises(UnknownMethod, match='"echo"'):
        getattr(Scheduler(), action)("eco")


def test_job_expires_from_when_it_was_due_unless_it_has_started(driver, limit):
    [started] = limit(jobs=1, expires="10min")
    driver.run(kind="failed", delay=timedelta(minutes=20))
    late, blocked = schedule("echo"), schedule("echo", after=started)
    in_time = [schedule("echo", delay="25min"), schedule("echo", expires=None)]
    driver.skip(minutes=30)
    assert late.pk not in [claim.id for claim in driver.request("echo", 10).claims]
    driver.run()
    assert statuses(late, blocked) == ["cancelled"] * 2
    assert "cancelled" not in statuses(started, *in_time)
    assert Job.objects.get(pk=late.pk).error.startswith("Expired")
