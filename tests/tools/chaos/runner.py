"""One run: the storm, the calm in which the backlog drains, and the evidence."""

import time
from math import ceil

from tests.support import settling

from . import evidence, faults
from .checks.options import IDLE_BUDGET
from .cluster import TIMEOUT, TINY_BATCH, Cluster

#: The backlog counts as stuck once it has not shrunk for this many seconds.
STUCK_AFTER = 30
_UNFINISHED = """SELECT count(*) FROM task_coordinator_job job
    WHERE finished_at IS NULL AND NOT EXISTS (
        SELECT FROM task_coordinator_dependency need
        JOIN task_coordinator_job parent ON parent.id = need.parent_id
        WHERE need.job_id = job.id AND needs_success
            AND parent.status IN ('failed', 'timed-out'))"""


def run(directory, seed, seconds, jobs, fault_names, sabotage=None, batch_size=TINY_BATCH):
    """Returns the evidence, and how many faults of each kind hit something."""
    with Cluster(directory, batch_size) as cluster:
        if sabotage:
            sabotage.edit(cluster.package)
        cluster.set_up()
        _execute(cluster, evidence.REMEMBER_PROCESSORS, *(sabotage.statements if sabotage else ()))
        cluster.start_processors()
        producer = cluster.start_producer(seed, ceil(jobs / seconds), jobs)
        hits = faults.storm(cluster, seed, seconds, fault_names)
        cluster.start_processors()
        assert producer.stop(TIMEOUT + jobs / 1000) == 0, producer.output
        _execute(cluster, "UPDATE task_coordinator_intervallock SET paused = true")
        _drain(cluster)
        processors = [host.processor for host in cluster.hosts]
        idle_cost = settling.least_cost(cluster.postgres, "postgres", processors, IDLE_BUDGET)
        return evidence.gather(cluster, cluster.stop_processors(), idle_cost), hits


def _execute(cluster, *statements):
    with cluster.postgres.connect() as connection:
        for statement in statements:
            connection.execute(statement)


def _drain(cluster):
    least, since = float("inf"), time.monotonic()
    while least and time.monotonic() < since + STUCK_AFTER:
        time.sleep(0.5)
        [left] = cluster.ask(_UNFINISHED)
        if left < least:
            least, since = left, time.monotonic()
