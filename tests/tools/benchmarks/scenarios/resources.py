"""Memory over a million jobs, and CPU at rest."""

import contextlib
import subprocess
import sys
import time

import psutil

from ..measures import check_outcomes, idle, make_params, wait_all_called
from ..project import ledger
from ..scenario import Scenario, Trial, at_most, times, within
from ..systems.base import query
from ..systems.coordinator import Ours
from ..workers import Workers, cpu_seconds, profiled
from .drains import RETRYABLE
from .schedules import add_schedules

BARE_DJANGO = """
import django.core.management
from django.conf import settings
from django.db import connection

settings.INSTALLED_APPS.remove("task_coordinator")
django.setup()
connection.ensure_connection()
print(flush=True)
input()
"""


def megabytes(process):
    """Resident memory, without the ledger's pages."""
    path = str(ledger.current().path)
    return sum(each.rss for each in process.memory_maps() if each.path != path) / 2**20


def largest_worker(workers):
    return max(megabytes(child) for parent in workers.parents for child in parent.children())


def bare_django():
    command = [sys.executable, "-c", BARE_DJANGO]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        size = megabytes(process)
        process.communicate(b"\n")
    return size


def long_drain(system, jobs):
    """The rate, and the largest worker's memory after a tenth of the jobs and after all."""
    system.add_many(make_params(jobs))
    system.analyze()
    with Workers(system.commands()) as workers, profiled():
        wait_all_called(workers, jobs // 10, timeout=60)
        early = largest_worker(workers)
        wait_all_called(workers, jobs, timeout=120)
        end = system.wait_finished()
        late = largest_worker(workers)
    check_outcomes(system, jobs)
    rate = jobs / (end - min(ledger.current().starts[:jobs]))
    return {"rate": rate, "growth": late - early, "overhead": late - bare_django()}


def idle_cpu(system, schedules, seconds=6):
    """Percentages of a core: the processor's processes, and those with their database backends."""
    if schedules:
        add_schedules(schedules, cron="0 9 29 2 *")
    with idle(system) as workers:
        ours, backends = workers.processes(), []
        for (pid,) in query("SELECT pid FROM pg_stat_activity WHERE datname = current_database()"):
            with contextlib.suppress(psutil.NoSuchProcess):
                backends.append(psutil.Process(pid))
        before = cpu_seconds(ours), cpu_seconds(ours + backends)
        time.sleep(seconds)
        after = cpu_seconds(ours), cpu_seconds(ours + backends)
    processor, both = (100 * (b - a) / seconds for a, b in zip(before, after, strict=True))
    return {"processor": processor, "both": both}


def drain_rate(system, jobs):
    return {"rate": RETRYABLE.measure(system, jobs)}


MILLION = Trial(RETRYABLE.system, long_drain, 1_000_000, once=True)
IDLE = Trial(Ours(), idle_cpu, 0)

SCENARIOS = [
    Scenario(
        "drain-million",
        "Drain of 1M jobs, no-op, `retries: 3`",
        MILLION,
        [Trial(RETRYABLE.system, drain_rate, 100_000, label="100,000 jobs", once=True)],
        aim=times(0.8),
        figure="rate",
    ),
    Scenario(
        "memory-growth",
        "A worker's growth, from job 100,000 to job 1M",
        MILLION,
        must=at_most(2),
        unit="MB",
        figure="growth",
    ),
    Scenario(
        "memory-overhead",
        "A worker's size after 1M jobs, above bare Django with a connection",
        MILLION,
        must=at_most(15),
        unit="MB",
        figure="overhead",
    ),
    Scenario(
        "idle",
        "An idle processor with its two workers",
        IDLE,
        must=at_most(1),
        unit="% of a core",
        figure="processor",
    ),
    Scenario(
        "idle-schedules",
        "An idle processor and its database backends, with 10,000 schedules",
        Trial(Ours(), idle_cpu, 10_000),
        [IDLE.called("no schedules")],
        must=within(0.1),
        unit="% of a core",
        figure="both",
    ),
]
