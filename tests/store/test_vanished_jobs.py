"""Jobs that wait for one which went away without a word are found, and moved on."""

import pytest
from django.db import connection

from task_coordinator import schedule, schedule_many
from task_coordinator.db import compat
from task_coordinator.models import Job

from .driver import statuses


def take_a_snapshot():
    connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    Job.objects.count()


@pytest.mark.postgres
@pytest.mark.parametrize("action", ["delete", "reschedule"])
def test_line_moves_on_when_an_old_snapshot_takes_its_holder_away(background, callers, action):
    holder = schedule("echo", serial_key="k")
    background.promote()
    caller = callers()
    caller.do(take_a_snapshot)
    joiner = schedule("echo", serial_key="k")
    background.promote()
    later = [holder.run_at.replace(year=3000)] if action == "reschedule" else []
    caller.do(getattr(holder, action), *later)
    caller.end(commit=True)
    assert background.run() == []
    background.sweep()
    assert background.run() == [joiner.pk]


def test_job_that_is_deleted_in_sql_holds_up_neither_its_line_nor_its_dependants(driver):
    holder, second, third = schedule_many("echo", [{}] * 3, serial_key="k")
    needy, tolerant = schedule("echo", after=holder), schedule("echo", after_finished=holder)
    driver.promote()
    compat.erase(Job.objects.filter(pk=holder.pk))
    assert driver.sweep() == 3
    driver.promote()
    assert statuses(second, third, needy, tolerant) == ["ready", "blocked", "cancelled", "ready"]


def test_jobs_that_wait_for_good_reason_are_left_alone(driver):
    holder, _ = schedule_many("echo", [{}] * 2, serial_key="k")
    schedule("echo", after=holder)
    driver.promote()
    assert driver.sweep() == 0
