"""Atomic handlers, limits, serial keys and dependencies."""

import itertools
import statistics
import time

from django.apps import apps

import task_coordinator

from ..measures import drain, make_params, p95, time_drain
from ..project import ledger
from ..scenario import Scenario, Trial, at_least, at_most, times
from ..systems.coordinator import HANDLERS, Ours
from .drains import DEFAULT, PROCRASTINATE

RATE = 200
NOOP = {"handle": f"{HANDLERS}.noop"}
FEATURES = {
    "JOB_HANDLERS": {
        "atomic": NOOP | {"atomic": True},
        "limited": NOOP | {"concurrency": 2, "rate_limit": "100/s", "expires": "1h"},
    }
}


def thousand_keys(params):
    return f"key-{params['n'] % 1_000}"


def one_key(params):
    return "key"


def drain_beside_features(system, jobs):
    """Other methods have limits, and other jobs wait for a time, a key or one another."""
    waiting = make_params(1_000)
    later = task_coordinator.schedule_many("limited", waiting, delay="1h", serial_key=thousand_keys)
    task_coordinator.schedule("atomic", {}, after=later)
    return drain(system, jobs)


class OursBesideFeatures(Ours):
    unfinished = f"{Ours.unfinished} AND method = 'work'"


def serial_gap(system, jobs):
    """The p95 of the milliseconds between the starts of one key's jobs, which do nothing."""
    drain(system, jobs)
    starts = ledger.current().starts[:jobs]
    gaps = [later - earlier for earlier, later in itertools.pairwise(starts)]
    if min(gaps) < 0:
        raise AssertionError("Jobs of one serial key ran out of order")
    return 1000 * p95(gaps)


def fan_in(system, jobs):
    """Jobs a second, counting the time to schedule the dependant and to run them all."""
    *parts, last = make_params(jobs + 1)
    system.add_many(parts)
    system.analyze()
    start = time.perf_counter()
    parents = apps.get_model("task_coordinator.Job").objects.filter(method="work")
    task_coordinator.schedule("work", last, after=parents)
    seconds = time.perf_counter() - start + time_drain(system, jobs + 1, timeout=60)
    starts = ledger.current().starts
    if starts[jobs] < max(starts[:jobs]):
        raise AssertionError("The dependant started before its dependencies")
    return jobs / seconds


def rate_limit_use(system, jobs):
    """Percentages of the limit: the mean use, and that of the busiest second."""
    drain(system, max(jobs, 2 * RATE))
    rows = apps.get_model("task_coordinator.Job").objects.order_by("started_at")
    claims = [at.timestamp() for at in rows.values_list("started_at", flat=True)]
    spans = [later - earlier for earlier, later in zip(claims, claims[RATE:], strict=False)]
    busiest = max(sum(first <= at < first + 1 for at in claims) for first in claims)
    return {"mean": 100 / statistics.mean(spans), "peak": 100 * busiest / RATE}


def as_fast_as_procrastinate(name, title, system):
    ours = Trial(system, drain, 2_500)
    return Scenario(name, f"Drain, no-op, {title}", ours, [PROCRASTINATE], must=times(1))


RATE_LIMITED = Trial(Ours(options={"rate_limit": f"{RATE}/s"}), rate_limit_use, 3 * RATE)
FAN_IN = Ours(options={"retries": 3})

SCENARIOS = [
    Scenario(
        "plain-beside-features",
        "Drain, no-op, while other methods use limits, keys and dependencies",
        Trial(OursBesideFeatures(extra_settings=FEATURES), drain_beside_features, DEFAULT.jobs),
        [DEFAULT.called("alone")],
        must=times(0.95),
    ),
    as_fast_as_procrastinate("atomic", "`atomic`", Ours(options={"atomic": True})),
    as_fast_as_procrastinate("limited", "`concurrency: 2`", Ours(options={"concurrency": 2})),
    as_fast_as_procrastinate(
        "rate-limited", "a `rate_limit` to spare", Ours(options={"rate_limit": "10000/s"})
    ),
    as_fast_as_procrastinate(
        "serial", "1,000 serial keys", Ours(keywords={"serial_key": thousand_keys})
    ),
    Scenario(
        "serial-gap",
        "From one job of a serial key to the next, p95",
        Trial(Ours(keywords={"serial_key": one_key}), serial_gap, 150),
        must=at_most(10),
        unit="ms",
    ),
    Scenario(
        "fan-in",
        "Fan-in over 200,000 jobs",
        Trial(FAN_IN, fan_in, 200_000, once=True),
        [Trial(FAN_IN, fan_in, 20_000, label="over 20,000")],
        must=times(0.8),
    ),
    Scenario(
        "rate-limit-use",
        f"Use of a limit of {RATE}/s",
        RATE_LIMITED,
        must=at_least(90),
        unit="% used",
        figure="mean",
    ),
    Scenario(
        "rate-limit-peak",
        f"Claims in the busiest second, under a limit of {RATE}/s",
        RATE_LIMITED,
        must=at_most(100),
        unit="% of the limit",
        figure="peak",
    ),
]
