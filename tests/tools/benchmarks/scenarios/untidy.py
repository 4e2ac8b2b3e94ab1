"""How much of a clean table's speed is kept on an untidy one."""

from dataclasses import replace

import psycopg

import task_coordinator

from ..loader import load_jobs
from ..measures import drain, make_params, time_drain
from ..project import ledger
from ..scenario import Scenario, Trial, times
from ..systems.base import database_url, query
from ..systems.coordinator import Ours
from .drains import RETRIES

MIXED = "mod(n, 201) - 100"


def future_jobs(scale):
    load_jobs(round(1_000_000 * scale), "scheduled", priority=MIXED)


def finished_jobs(scale):
    load_jobs(round(5_000_000 * scale), "succeeded")


def jobs_not_to_run(scale):
    load_jobs(round(1_000_000 * scale), "ready", method="'work1'", priority=MIXED)
    load_jobs(round(1_000_000 * scale), "ready", method="'unserved'", priority=MIXED)
    task_coordinator.Scheduler().pause("work1")


def drain_with_stale_statistics(system, jobs):
    """The planner has last seen a few finished jobs, and none that is ready."""
    query(f"ALTER TABLE {system.table} SET (autovacuum_enabled = false)")
    load_jobs(1_000, "succeeded")
    system.analyze()
    system.add_many(make_params(jobs))
    return jobs / time_drain(system, jobs)


def drain_under_old_snapshot(system, jobs, share):
    """Really run `jobs / share` jobs first, none of whose dead rows can be removed."""
    earlier = round(jobs / share)
    with psycopg.connect(database_url()) as reader:
        reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        reader.execute(f"SELECT count(*) FROM {system.table}")
        system.add_many(make_params(earlier))
        time_drain(replace(system, slots=1 if system.options else 64), earlier, timeout=60)
        ledger.current().clear()
        system.add_many(make_params(jobs))
        system.analyze()
        return jobs / time_drain(system, jobs, earlier=earlier)


def scenarios(kind, wording, system, jobs):
    def untidy(name, title, measure=drain, keep=0.8, arguments=None, **changes):
        return Scenario(
            f"{name}-{kind}",
            f"Drain, {wording}, {title}",
            Trial(replace(system, **changes), measure, jobs, arguments or {}),
            [Trial(system, drain, jobs, label="clean")],
            must=times(keep),
        )

    return [
        untidy("future", "1M future jobs at mixed priorities", prepare_table=future_jobs),
        untidy("finished", "5M finished jobs", prepare_table=finished_jobs),
        untidy(
            "paused",
            "1M jobs of a paused method and 1M of an unserved one",
            prepare_table=jobs_not_to_run,
            methods=2,
        ),
        untidy("methods", "300 registered methods", methods=300),
        untidy("stale", "stale statistics", drain_with_stale_statistics),
        untidy(
            "snapshot",
            "after 100,000 jobs under an old snapshot",
            drain_under_old_snapshot,
            keep=0.5,
            arguments={"share": jobs / 100_000},
        ),
    ]


SCENARIOS = [
    *scenarios("retries", "`retries: 3`", Ours(options=RETRIES), 50_000),
    *scenarios("default", "defaults", Ours(), 3_000),
]
