"""Background work reads rows in proportion to what it changes, whatever the statistics say.

Rows are counted, not timed: on a processor's own session, with its generic plans.
"""

import contextlib

import pytest
from django.db import connections, transaction

from task_coordinator import schedule, schedule_many
from task_coordinator.db import batching
from task_coordinator.models import Job
from task_coordinator.store.jobs import retention
from task_coordinator.store.waiting import promoter

from .driver import DB

pytestmark = pytest.mark.postgres

TABLES = "task_coordinator_job, task_coordinator_dependency"
MANY = 20 * batching.ROWS


def execute(statement, *params):
    with connections[DB].cursor() as cursor:
        cursor.execute(statement, params)
        return cursor.description and cursor.fetchall()


def load(status, **columns):
    """Adds MANY jobs, and returns the first one's id. Each column is SQL, and may use `n`."""
    columns = {"run_at": "now() - interval '1 hour'", "method": "'bulk'", **columns}
    [(first,)] = execute(
        f"""WITH added AS (
            INSERT INTO task_coordinator_job
                (params, priority, created_at, status, {", ".join(columns)})
            SELECT '{{}}', 0, now(), %s, {", ".join(columns.values())}
            FROM generate_series(1, %s) AS n RETURNING id)
        SELECT min(id) FROM added""",
        status,
        MANY,
    )
    return first


def link(job, parent, state):
    execute(
        f"""INSERT INTO task_coordinator_dependency (job_id, parent_id, needs_success, state)
        SELECT {job}, {parent}, true, %s FROM generate_series(0, %s) AS n""",
        state,
        MANY - 1,
    )


def rows_read():
    [(count,)] = execute(
        """SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
        WHERE relnamespace = 'public'::regnamespace"""
    )
    return count


@pytest.fixture(
    params=[
        "of history alone",
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("of empty tables", "of emptied tables", "fresh")
        ),
    ]
)
def reading(request, background):
    """`with reading(most):` fails if the block reads more rows than that."""
    execute(f"TRUNCATE {TABLES}")
    if request.param == "of emptied tables":  # Pages with no live row: every estimate is zero.
        link("n", load("ready"), "met")
        for table in TABLES.split(", "):
            execute(f"DELETE FROM {table}")
    execute(f"ANALYZE {TABLES}")
    with transaction.atomic():
        load("succeeded", method="'echo'", finished_at="now() - n * interval '1 second'")
        if request.param == "of history alone":
            execute(f"ANALYZE {TABLES}")

        @contextlib.contextmanager
        def at_most(most, what):
            if request.param == "fresh":
                execute(f"ANALYZE {TABLES}")
            before = rows_read()
            yield
            assert rows_read() - before <= most, what

        yield at_most
        transaction.set_rollback(True)


def step():
    assert promoter.Promoter(DB).advance(promoter.look(DB))


def test_one_job_costs_the_same_amid_a_backlog_of_every_kind(background, reading):
    load(
        "scheduled",
        run_at="now() + interval '1 day'",
        serial_key="'k'",
        expires_at="now() + '2 days'",
    )
    load("blocked", serial_key="'long'", turn="'waiting'")
    parents = load("ready", awaited="true")
    link(schedule("echo", after=parents).pk, f"{parents} + n", "waiting")
    link(f"{load('blocked')} + n", parents, "waiting")
    link(f"{parents} + n", f"{parents} - 1", "met")
    background.promote()

    first, second = schedule_many("echo", [{}] * 2, serial_key="k")
    child = schedule("echo", after=second)
    for job in (first, second, child):
        with reading(200, "promoting"):
            background.promote()
        claims = background.request("echo").claims
        assert claims[0].id == job.pk
        background.end(claims, "failed" if job is child else "succeeded")
    with reading(200, "one end of a fan-in"):
        Job.objects.filter(pk=parents + 5).update(status="succeeded", finished_at=background.now())
        background.promote()
    with reading(200, "control"):
        for action in (child.retry, child.reschedule, child.cancel, child.delete):
            action()


def test_batch_of_due_or_expired_jobs_costs_a_batch(reading):
    load("scheduled")
    load("ready", expires_at="now()")
    with reading(10 * batching.ROWS, "promoting"):
        step()


@pytest.mark.parametrize("keys", ["n", "mod(n, 1000)", "0"])
def test_batch_of_serial_jobs_costs_a_batch(reading, keys):
    load("blocked", serial_key=keys, turn="'asking'")
    with reading(10 * batching.ROWS, "reviewing turns"):
        step()


def test_batch_of_a_fan_in_costs_a_batch(reading):
    child = schedule("echo", delay="1h")
    parents = load("succeeded", finished_at="now()", awaited="true")
    link(child.pk, f"{parents} + n", "waiting")
    Job.objects.filter(pk=child.pk).update(status="blocked")
    with reading(17 * batching.ROWS, "checking dependencies"):
        step()


def test_batch_of_a_fan_out_costs_a_batch(background, reading):
    parent = schedule("echo")
    children = load("blocked")
    link(f"{children} + n", parent.pk, "met")
    link(f"{children} + n", parent.pk, "waiting")
    Job.objects.filter(pk=parent.pk).update(awaited=True)
    background.end(background.request("echo").claims)
    with reading(19 * batching.ROWS, "checking dependencies"):
        step()


def test_batch_of_pruning_costs_a_batch(background, reading, monkeypatch):
    monkeypatch.setattr(retention, "_BATCH_TIME", 60)
    parents = load("ready", awaited="true")
    link(f"{load('blocked')} + n", f"{parents} + n", "waiting")
    background.skip(days=15)
    sweep = retention.prune(DB)
    next(size for size in sweep if size >= 64)
    with reading(15 * 4 * 64, "pruning"):
        assert next(sweep) >= 64
