"""Rows that were written with update(), bulk_create() or SQL keep the guarantees."""

from datetime import timedelta

import pytest
from django.db import connection
from django.utils import timezone

from task_coordinator import Processor, schedule, schedule_many
from task_coordinator.models import Job
from task_coordinator.testing import run_jobs, time_out
from tests.support import wait_for_status

from .driver import ids


def by_update(run_at):
    job = schedule("echo")
    Job.objects.update(run_at=run_at)
    return job


def by_bulk_update(run_at):
    job = schedule("echo")
    job.run_at = run_at
    Job.objects.bulk_update([job], ["run_at"])
    return job


def by_save(run_at):
    job = schedule("echo")
    job.run_at = run_at
    job.save(update_fields=["run_at"])
    return job


def by_bulk_create(run_at):
    return Job.objects.bulk_create(Job(method="echo", run_at=run_at) for _ in range(1))[0]


def by_sql(run_at):
    job = schedule("echo")
    value = Job._meta.get_field("run_at").get_db_prep_value(run_at, connection)
    connection.cursor().execute("UPDATE task_coordinator_job SET run_at = %s", [value])
    return job


@pytest.mark.parametrize("write", [by_update, by_bulk_update, by_save, by_bulk_create, by_sql])
def test_job_waits_for_a_time_that_was_written_to_its_row(db, write):
    tomorrow = timezone.now() + timedelta(days=1)
    job = write(tomorrow)

    assert run_jobs() == []
    assert Job.objects.get().status == "scheduled"
    assert run_jobs("25h") == [job]
    assert Job.objects.get().started_at >= tomorrow


def test_processor_starts_an_updated_job_at_its_new_time(site, ledger):
    soon = timezone.now() + timedelta(seconds=2)
    job = by_update(soon)
    with Processor():
        wait_for_status(job, "succeeded")
    assert ledger.wait("start", job).time >= soon.timestamp()


def test_job_that_is_updated_to_a_later_time_gives_up_its_turn(driver):
    first, second = schedule_many("echo", [{}] * 2, serial_key="k")
    driver.promote()
    Job.objects.filter(pk=first.pk).update(run_at=driver.now() + timedelta(days=1))
    assert run_jobs() == [second]


def test_jobs_from_bulk_create_take_turns(driver):
    jobs = Job.objects.bulk_create([Job(method="echo", serial_key="k") for _ in range(2)])
    assert [driver.run(), driver.run()] == [[job.pk] for job in jobs]


def test_jobs_that_are_given_a_serial_key_by_update_take_turns(driver):
    jobs = schedule_many("echo", [{}] * 2)
    Job.objects.update(serial_key="k")
    assert len(driver.claim()) == 0
    assert ids(run_jobs()) == ids(jobs)


def test_job_that_was_left_ready_by_running_ahead_can_time_out(db):
    job = by_update(timezone.now() + timedelta(days=1))
    assert time_out(job).status == "timed-out"
