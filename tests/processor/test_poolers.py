"""PgBouncer in transaction mode, and Django's own pool."""

import pytest
from django.db import connection

from task_coordinator import schedule, schedule_many
from task_coordinator.models import Job
from tests.support import (
    holds_for,
    wait_for_status,
    wait_until,
)
from tests.testapp.models import Note
from tests.testapp.unruly import entry

pytestmark = pytest.mark.postgres
slow = pytest.mark.slow

ONE = ("--processes", "1")
LEASE = 4
SETTINGS = {"LEASE": f"{LEASE}s", "POLL_INTERVAL": "200ms"}


@slow
@pytest.mark.parametrize("setup", ["pgbouncer", "pool", "server_side_binding"])
def test_everything_runs_once_and_leases_hold_behind_a_pool(site, ledger, request, setup):
    options = {"pool": {"pool": {"min_size": 1, "max_size": 2}}, "pgbouncer": {}}
    via = request.getfixturevalue("pgbouncer") if setup == "pgbouncer" else None
    database = site.database(via=via, OPTIONS=options.get(setup, {setup: True}))
    handlers = {
        "hold": entry("hold", retries=1),
        "write": entry("write_note"),
        "ahead": entry("write_note", retries=1),
        "atomic": entry("write_note", atomic=True, concurrency=2),
        "async": entry("async_look_around"),
        "flaky": entry("fail", retries=1, backoff="10ms"),
        "hung": entry("query_then_clean_up", timeout="1s"),
    }
    site.configure(JOB_HANDLERS=handlers, TASK_COORDINATOR=SETTINGS)
    held = schedule("hold")
    processors = [
        site.start(*ONE, "--concurrency", "6", settings={"DATABASES": {"default": database}})
        for _ in range(2)
    ]
    for method in ("write", "ahead", "atomic", "async", "flaky"):
        schedule_many(method, [{"times": 1}] * 60)

    wait_until(lambda: Job.objects.filter(status="succeeded").count() == 300, 60)
    assert "killed" not in wait_for_status(schedule("hung"), "timed-out").error
    holds_for(Job.objects.filter(pk=held.pk, status="running", attempt=1).exists, 2 * LEASE)
    ledger.open_gate()

    assert [processor.stop() for processor in processors] == [0, 0]
    assert (Note.objects.count(), ledger.count("start")) == (181, 362)
    assert not any("cannot use" in processor.output for processor in processors)


def test_processor_leaves_nothing_on_a_poolers_connections(site, pgbouncer):
    job = schedule("echo")

    assert "found by polling" in site.burst(*ONE, via=pgbouncer).output

    assert job.wait("0s").status == "succeeded"
    residue = """SELECT name FROM pg_settings WHERE source = 'session' AND name != 'TimeZone'
        AND name != 'application_name' UNION SELECT name FROM pg_prepared_statements
        UNION SELECT pg_listening_channels()"""
    with pgbouncer.connect(connection.settings_dict["NAME"]) as client:
        for _ in range(pgbouncer.settings["default_pool_size"]):
            assert client.execute(residue, prepare=False).fetchall() == []


def test_listen_database_brings_wake_ups_around_a_pooler(site, pgbouncer):
    databases = {"default": site.database(via=pgbouncer), "other": site.database()}
    site.configure(TASK_COORDINATOR={"LISTEN_DATABASE": "other", "POLL_INTERVAL": "1h"})
    site.start(*ONE, settings={"DATABASES": databases})

    for _ in range(3):
        wait_for_status(schedule("echo"), "succeeded")
