"""A claim stays cheap whatever the planner believes, measured in what PostgreSQL reads."""

import time

import pytest
from django.db import connection

from task_coordinator import Processor, schedule_many
from task_coordinator.models import Job
from tests.support import wait_until
from tests.testapp.unruly import entry

pytestmark = pytest.mark.postgres
slow = pytest.mark.slow

TABLE = Job._meta.db_table


@pytest.fixture
def sql(site, postgres):
    with postgres.connect(connection.settings_dict["NAME"]) as admin:
        admin.execute(f"ALTER TABLE {TABLE} SET (autovacuum_enabled = off)")
        yield admin.execute
        admin.execute(f"ALTER TABLE {TABLE} RESET (autovacuum_enabled)")


def rows_read(sql):
    """Index entries and rows so far. A session reports them, at the latest, as it ends."""
    connection.close()
    others = """SELECT 1 FROM pg_stat_activity WHERE datname = current_database()
        AND backend_type = 'client backend' AND pid != pg_backend_pid() AND xact_start IS NULL"""
    wait_until(lambda: not sql(others).fetchone())
    query = """SELECT seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i
        WHERE i.relid = t.relid) FROM pg_stat_user_tables t WHERE relname = %s"""
    return sql(query, [TABLE]).fetchone()[0]


@pytest.mark.parametrize(
    ("backlog", "retries", "pooled"),
    [
        (20_000, 0, False),
        pytest.param(200_000, 0, False, marks=slow),
        pytest.param(200_000, 1, False, marks=slow),
        pytest.param(200_000, 0, True, marks=slow),
    ],
)
def test_claims_stay_small_and_cheap_after_an_empty_table_was_analyzed(
    site, ledger, sql, request, backlog, retries, pooled
):
    site.configure(JOB_HANDLERS={"hold": entry("hold", retries=retries)})
    sql(f"VACUUM ANALYZE {TABLE}")
    ledger.open_gate("open")
    schedule_many("hold", [{"gate": "open"}] * 200 + [{}] * backlog)
    before = rows_read(sql)

    via = request.getfixturevalue("pgbouncer") if pooled else None
    flags = ("--processes", "1", "--concurrency", "4", "--shutdown-timeout", "0s")
    processor = site.start(*flags, via=via)
    ledger.wait("start", count=204)
    wait_until(lambda: ledger.count("end") == 200)
    assert processor.stop() == 0
    if via:
        via.stop()

    assert ledger.count("start") == 204
    assert rows_read(sql) - before < backlog / 2


@slow
@pytest.mark.timeout(300)
def test_claims_do_not_wade_through_rows_that_an_old_snapshot_keeps(site, sql, postgres):
    site.configure(JOB_HANDLERS={"nothing": entry("nothing")})
    count = 20_000
    last = schedule_many("nothing", [{}] * count)[-1]
    before, began = rows_read(sql), time.monotonic()

    with postgres.connect(connection.settings_dict["NAME"]) as old:
        old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        old.execute("SELECT 1")
        with Processor():
            last.wait("4min")

    # It starts over ten times a second. Doing so for each claim would make 10,000 passes.
    passes = (rows_read(sql) - before) / count
    assert passes < 20 + 20 * (time.monotonic() - began)
    assert Job.objects.filter(status="succeeded").count() == count
