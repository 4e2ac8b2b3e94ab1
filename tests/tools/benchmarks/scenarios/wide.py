"""Every other way in, and inputs that nothing was tuned to. A low ratio marks a gap to close."""

import subprocess
import time
from dataclasses import replace

from ..measures import add_each, add_many, check_outcomes, drain, make_params
from ..scenario import Scenario, Trial
from ..systems.base import manage
from ..systems.coordinator import Embedded, Ours, OursTasks
from ..systems.django_ox import DjangoOx
from ..systems.pgqueuer import PgQueuer
from ..workers import profiled
from .drains import RETRIES

PLAIN = Trial(Ours(), drain, 3_000, label="the usual drain")
RETRYABLE = Trial(Ours(options=RETRIES), drain, 50_000, label="the usual drain")
SCHEDULE = Trial(Ours(), add_each, 2_000, label="the usual `schedule()`")
SCHEDULE_MANY = Trial(Ours(), add_many, 50_000, label="the usual `schedule_many()`")


def own_key(params):
    return f"key-{params['n']}"


def run_jobs(system, jobs):
    from task_coordinator import testing

    system.add_many(make_params(jobs))
    with profiled():
        start = time.perf_counter()
        testing.run_jobs(max_jobs=jobs + 1)
        seconds = time.perf_counter() - start
    check_outcomes(system, jobs)
    return jobs / seconds


def burst(system, jobs):
    """Seconds for the whole command, from its launch to its exit."""
    system.add_many(make_params(jobs))
    start = time.perf_counter()
    command = manage("runprocessor", "--burst", "--processes", system.processes)
    subprocess.run(command, check=True, capture_output=True, timeout=30)
    seconds = time.perf_counter() - start
    check_outcomes(system, jobs)
    return seconds


def varied(name, title, usual, jobs=None, once=False, kind=None, **changes):
    """A usual trial with one thing changed, beside the usual one."""
    system = replace(usual.system, **changes)
    system = kind(**vars(system)) if kind else system
    ours = Trial(system, usual.measure, jobs or usual.jobs, once=once)
    return Scenario(f"wide-{name}", title, ours, [usual])


def beside(name, title, measure, ours, peer, jobs, peer_jobs=None, **arguments):
    rival = Trial(peer, measure, peer_jobs or jobs, arguments, peer.name)
    return Scenario(f"wide-{name}", title, Trial(ours, measure, jobs, arguments), [rival])


def payloads(name, size, to_drain, to_add):
    peer = PgQueuer(batch=min(500, to_drain // 10))
    return [
        beside(
            f"drain-{name.lower().replace(' ', '')}",
            f"Drain, `retries: 3`, params of {name}",
            drain,
            RETRYABLE.system,
            peer,
            to_drain,
            payload=size,
        ),
        beside(
            f"schedule-{name.lower().replace(' ', '')}",
            f"`schedule()`, params of {name}",
            add_each,
            Ours(),
            peer,
            to_add,
            payload=size,
        ),
    ]


SCENARIOS = [
    varied("aschedule", "`aschedule()`", SCHEDULE, asynchronous=True),
    *(
        varied(key.replace("_", "-"), f"`schedule({key}=...)`", SCHEDULE, keywords={key: own_key})
        for key in ("idempotency_key", "dedupe_key", "serial_key")
    ),
    varied(
        "many-keys",
        "`schedule_many(idempotency_key=...)`",
        SCHEDULE_MANY,
        20_000,
        keywords={"idempotency_key": own_key},
    ),
    varied("many-large", "`schedule_many()`, 500,000 in one call", SCHEDULE_MANY, 500_000, True),
    beside(
        "many-small",
        "`schedule_many()`, 10 to a call",
        add_many,
        Ours(),
        PgQueuer(),
        10_000,
        batch=10,
    ),
    beside(
        "aenqueue",
        "`aenqueue()`",
        add_each,
        OursTasks(asynchronous=True),
        DjangoOx(asynchronous=True),
        1_000,
    ),
    beside(
        "async-task",
        "Drain, async `@task`",
        drain,
        OursTasks("async_noop"),
        DjangoOx("async_noop", slots=4),
        2_500,
        800,
    ),
    varied("async-default", "Drain, async no-op, defaults", PLAIN, handler="async_noop"),
    varied("embedded", "Drain, two embedded `Processor`s, defaults", PLAIN, kind=Embedded),
    varied(
        "embedded-retries",
        "Drain, two embedded `Processor`s, `retries: 3`",
        RETRYABLE,
        30_000,
        kind=Embedded,
    ),
    Scenario("wide-run-jobs", "`run_jobs()`", Trial(Ours(), run_jobs, 1_000), [PLAIN]),
    varied("sqlite-schedule", "`schedule()` on SQLite", SCHEDULE, 600, storage="sqlite"),
    varied("sqlite-many", "`schedule_many()` on SQLite", SCHEDULE_MANY, storage="sqlite"),
    varied("sqlite-drain", "Drain on SQLite, defaults", PLAIN, 800, storage="sqlite"),
    varied("sqlite-retries", "Drain on SQLite, `retries: 3`", RETRYABLE, 20_000, storage="sqlite"),
    *payloads("100 B", 100, 30_000, 2_000),
    *payloads("10 kB", 10_000, 5_000, 1_000),
    *payloads("1 MB", 1_000_000, 100, 40),
    beside(
        "small", "Drain of 100 jobs, `retries: 3`", drain, RETRYABLE.system, PgQueuer(batch=50), 100
    ),
    varied("large", "Drain of 30,000 jobs, defaults", PLAIN, 30_000, True),
    Scenario(
        "wide-burst",
        "`runprocessor --burst` on 10 jobs, from launch to exit",
        Trial(Ours(), burst, 10),
        unit="s",
    ),
    varied("failing", "Drain, every job raises, defaults", PLAIN, 2_000, handler="fail"),
    varied("spread", "Drain over 50 methods at 5 priorities", PLAIN, methods=50, spread=True),
    varied(
        "spread-retries",
        "Drain over 50 methods at 5 priorities, `retries: 3`",
        RETRYABLE,
        30_000,
        methods=50,
        spread=True,
    ),
]
