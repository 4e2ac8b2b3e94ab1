import pytest
from django.db import connection, transaction

from task_coordinator import schedule
from task_coordinator.health import methods, problems, selection, throughput
from task_coordinator.health.selection import STATUSES
from tests.support.factories import IntervalLockFactory, JobFactory

from .pages import JOBS, OVERVIEW, PROCESSORS, SCHEDULES, page_of

LOAD = """
    INSERT INTO task_coordinator_job
        (method, params, status, priority, run_at, created_at, finished_at, serial_key)
    SELECT 'm' || mod(n, 3), '{}', status, mod(n, 5), at, at,
        CASE WHEN status IN ('succeeded', 'failed') THEN at END, 'key'
    FROM generate_series(1, 5000) AS n, LATERAL (SELECT now() - n * interval '1 s') AS times(at),
        unnest(ARRAY['ready', 'blocked', 'succeeded', 'failed']) AS status"""
ANALYZE = "ANALYZE task_coordinator_job"
DRAIN = [
    "DELETE FROM task_coordinator_job WHERE method <> 'echo'",
    "VACUUM (TRUNCATE false) task_coordinator_job",
]
HISTORIES = {
    "fresh": [LOAD, ANALYZE],
    "of a new table": [ANALYZE, LOAD],
    "of a drained table": [LOAD, *DRAIN, ANALYZE, LOAD],
}
ROWS_READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
    WHERE oid = %(table)s::regclass
        OR oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = %(table)s::regclass)"""


@pytest.mark.postgres
@pytest.mark.parametrize("statistics", HISTORIES)
def test_no_page_reads_all_jobs_of_any_status(
    transactional_db, admin_client, monkeypatch, statistics
):
    monkeypatch.setattr(selection, "CAP", 100)
    monkeypatch.setattr(throughput, "TAIL", 100)
    monkeypatch.setattr(problems, "_CHECKED", 100)
    monkeypatch.setattr(methods, "BUDGETS", dict.fromkeys(methods.BUDGETS, 100))
    # The gauge would count the index entries that earlier, rolled-back tests have left.
    connection.cursor().execute("TRUNCATE task_coordinator_job CASCADE")
    lock = IntervalLockFactory()
    job = JobFactory(interval_lock=lock, serial_key="key", status="blocked", turn="waiting")
    waiting = schedule("echo", after=(failed := JobFactory(status="failed")))
    filters = [f"status={status}{more}" for status in STATUSES for more in ("", "&method=m1")]
    filters += ["", "since=1h", "q=key&status=cancelled", f"schedule={lock.pk}&status=failed"]
    filters += [f"after={failed.pk}", f"before={waiting.pk}&status=failed&since=1h"]
    addresses = [OVERVIEW, SCHEDULES, PROCESSORS, page_of(job), page_of(lock), f"{JOBS}act/retry/"]
    addresses.append(page_of(waiting))

    with connection.cursor() as cursor:

        def rows_read():
            cursor.execute(ROWS_READ, {"table": "task_coordinator_job"})
            return cursor.fetchone()[0]

        for statement in HISTORIES[statistics]:
            cursor.execute(statement)
        with transaction.atomic():
            for address in addresses + [f"{JOBS}?{query}" for query in filters]:
                before = rows_read()
                assert admin_client.get(address).status_code == 200
                assert rows_read() - before < 2500, address
            # The gauge does see a read of the whole table.
            before = rows_read()
            cursor.execute("SELECT max(params::text) FROM task_coordinator_job")
            assert rows_read() - before > 20_000
