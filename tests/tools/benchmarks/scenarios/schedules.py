"""How punctual ticks are, alone and ten thousand at once."""

import time
from datetime import UTC, datetime, timedelta

from django.apps import apps
from django.db import connection
from django.db.models import F

import task_coordinator

from ..measures import p95
from ..project import ledger
from ..scenario import Scenario, Trial, at_most
from ..systems.base import query
from ..systems.coordinator import Ours
from ..workers import Workers, profiled


def add_schedules(count, **timing):
    """Make one schedule with `every()`, and copy its row."""
    meta = task_coordinator.every("schedule", "work", **timing)._meta
    fields = [field for field in meta.concrete_fields if field is not meta.auto_field]
    columns = [connection.ops.quote_name(field.column) for field in fields]
    values = ["name || n" if column == '"name"' else column for column in columns]
    query(
        f"INSERT INTO {meta.db_table} ({', '.join(columns)})"
        f" SELECT {', '.join(values)} FROM {meta.db_table}, generate_series(2, %s) AS n",
        [count],
    )
    query(f"ANALYZE {meta.db_table}")


def tick_lateness(system, ticks):
    """The p95 of the milliseconds from a tick to the start of its run."""
    book = ledger.current()
    runs = apps.get_model("task_coordinator.Job").objects.filter(status="succeeded")
    task_coordinator.every("schedule", "work", interval="100ms")
    with Workers(system.commands()) as workers:
        workers.wait(lambda: book.called(1_000), "the first run")
        workers.wait_quiet()
        since, before = datetime.now(UTC), book.called(1_000)
        with profiled():
            workers.wait(lambda: book.called(1_000) > before + ticks, "the runs", interval=0.25)
    late = [book.starts[run.pk] - run.tick.timestamp() for run in runs if run.tick > since]
    return 1000 * p95(late)


def mass_tick(system, schedules):
    """Seconds from when all schedules fall due until each has its job."""
    add_schedules(schedules, cron="0 9 * * *")
    locks = apps.get_model("task_coordinator.IntervalLock").objects
    with Workers(system.commands()) as workers:
        system.add({"n": 0})
        workers.wait(system.ended_as_expected, "the processor to start", interval=0.05)
        workers.wait_quiet()
        # Rather than wait for a whole minute, put them back to their last tick.
        locks.update(next_run_at=F("next_run_at") - timedelta(days=1))
        start = time.perf_counter()
        locks.first().skip(0)  # Any edit wakes the processor.
        with profiled():
            workers.wait(lambda: system.count() > schedules, "a job for each", interval=0.025)
            seconds = time.perf_counter() - start
    if (jobs := system.count() - 1) != schedules:
        raise AssertionError(f"{schedules:,} schedules made {jobs:,} jobs")
    return seconds


SCENARIOS = [
    Scenario(
        "tick",
        "From a tick to the start of its run, when idle, p95",
        Trial(Ours("tick"), tick_lateness, 25),
        must=at_most(10),
        unit="ms",
    ),
    Scenario(
        "mass-tick",
        "10,000 cron schedules, due together, all have their jobs",
        Trial(Ours("tick"), mass_tick, 10_000),
        must=at_most(2),
        unit="s",
    ),
]
