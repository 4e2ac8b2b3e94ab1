"""A flood of waiting jobs delays no other work. Steps of the promoter are counted, not timed."""

from collections import Counter

import pytest

from task_coordinator import schedule, schedule_many
from task_coordinator.db import batching
from task_coordinator.models import Job
from tests.support import batches, handler

from .driver import statuses

BATCH = 20
FLOOD = [{"n": n} for n in range(20 * BATCH)]


@pytest.fixture(autouse=True)
def _two_methods(settings, monkeypatch):
    settings.JOB_HANDLERS = dict.fromkeys(["echo", "other", "parent"], handler("echo"))
    batches.shrink(BATCH, monkeypatch.setattr)


class Waits:
    """Adds jobs that all become able to run when `end()` is called."""

    def __init__(self, reason, driver):
        self._reason, self._driver = reason, driver
        self._parent = schedule("parent")
        self._keys = iter(range(10**6))

    def add(self, method, params, **keywords):
        if self._reason == "a time":
            keywords["delay"] = "1h"
        elif self._reason == "a serial key":
            keywords["serial_key"] = lambda _: next(self._keys)
        else:
            keywords["after"] = self._parent if self._reason == "one parent" else schedule("parent")
        return schedule_many(method, params, **keywords)

    def end(self):
        if self._reason == "a time":
            self._driver.skip(hours=2)
        elif self._reason != "a serial key":
            self._driver.end(self._driver.claim("parent"))


@pytest.fixture(params=["a time", "a serial key", "one parent", "their own parents"])
def waits(request, driver):
    return Waits(request.param, driver)


def ready():
    return Counter(Job.objects.filter(status="ready").values_list("method", "priority"))


@pytest.mark.parametrize(
    ("method", "priority"),
    [("echo", 100), ("other", 100), ("other", 0), ("other", -100)],
    ids=["higher priority", "both differ", "another method", "a lower one of another method"],
)
def test_job_amid_a_flood_is_promoted_in_the_first_step(driver, waits, method, priority):
    waits.add("echo", FLOOD)
    [job] = waits.add(method, [{}], priority=priority)
    waits.add("echo", FLOOD)
    waits.end()

    driver.promote_once()

    assert statuses(job) == ["ready"]
    assert 0 < ready()["echo", 0] <= 2 * batching.ROWS


def test_higher_priority_of_a_method_is_promoted_before_its_lower(driver, waits):
    waits.add("echo", FLOOD)
    waits.add("echo", FLOOD, priority=1)
    waits.end()

    for _ in range(5):
        driver.promote_once()

    assert ready()["echo", 1] >= 4 * batching.ROWS
    assert ready()["echo", 0] == 0


def test_methods_of_equal_priority_share_each_batch(driver, waits):
    waits.add("echo", FLOOD)
    waits.add("other", FLOOD)
    waits.end()

    driver.promote_once()

    assert ready()["echo", 0] == ready()["other", 0] > 0


@pytest.mark.parametrize("reason", ["serial_key", "after"])
def test_flood_that_cannot_run_yet_delays_no_new_job_of_its_method(driver, reason):
    parent = schedule("parent")
    schedule_many("echo", FLOOD, **{reason: "k" if reason == "serial_key" else parent})
    job = schedule("echo", serial_key="free", after=(own := schedule("other")))
    driver.end(driver.request(own.method).claims)

    for _ in range(2):
        driver.promote_once()

    assert statuses(job) == ["ready"]


@pytest.mark.postgres
def test_job_between_two_floods_that_a_caller_holds_up_is_reached(background, callers):
    held = schedule("parent")
    schedule_many("echo", FLOOD[: 3 * BATCH], after=held)
    job = schedule("echo", after=schedule("other"))
    schedule_many("echo", FLOOD[: 3 * BATCH], after=held)
    background.end(background.request("other").claims)
    callers().do(held.cancel)

    for _ in range(5):
        background.promote_once()

    assert statuses(job) == ["ready"]
