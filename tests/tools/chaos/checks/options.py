"""What the options of a job promise, and what a processor does."""

import re
from itertools import pairwise

from tests.support import settling

from ..evidence import group
from ..project.methods import HANDLERS, RATE
from .finding import peak

#: A short lease and a short poll make these processors busier than those with the defaults.
IDLE_BUDGET = {name: 2 * most for name, most in settling.BUDGET.items()}
OWN_FAULT = re.compile(r".*(has died|exited with exit code|signal \d+ \(SIG(?!KILL)).*")


def atomic_writes(evidence, finding):
    jobs = evidence.of("atomic")
    for job in jobs:
        written = evidence.notes.get(job.id, [])
        expected = [job.result] if job.status == "succeeded" else []
        finding.require(written == expected, job, "has the writes of", written, "not", expected)
    finding.examined(len(jobs), "atomic jobs")
    undone = sum(run.start != job.result for job in jobs for run in job.runs)
    finding.examined(undone, "runs that had to be rolled back")


def serial_order(evidence, finding):
    # A transaction whose COMMIT got no reply may have committed after the next one.
    unknown = {t.number for t in evidence.transactions if t.fate == "unknown"}
    lines = group(evidence.jobs.values(), lambda job: job.serial_key)
    turns = 0
    for jobs in lines.values():
        runs = [run for job in jobs if job.params["batch"] not in unknown for run in job.runs]
        for run, later in pairwise(sorted(runs, key=lambda run: run.claimed)):
            turns += 1
            finding.require(run.job <= later.job, run, "overtook", later)
    finding.examined(turns, "turns")


def limits(evidence, finding):
    runs = [run for job in evidence.of("limited") for run in job.runs]
    most, when = peak((run.start, run.end) for run in runs if not evidence.was_frozen(run))
    limit = HANDLERS["limited"]["concurrency"]
    finding.require(most <= limit, most, "runs at", when, "under a concurrency of", limit)
    finding.examined(len(runs), "runs under a concurrency limit")

    claims = sorted(run.claimed for job in evidence.of("rated") for run in job.runs)
    for first, last in zip(claims, claims[RATE:], strict=False):
        finding.require(last - first >= 1_000_000, RATE + 1, "claims in the second after", first)
    finding.examined(max(len(claims) - RATE, 0), "windows of a rate limit")


def dependencies(evidence, finding):
    started = [job for job in evidence.of("dependant") if job.runs]
    finding.examined(len(started), "dependants that started")
    doomed = [job for job in evidence.of("dependant") if job.params.get("doomed")]
    finding.met(len(doomed), "dependants of a cancelled job")
    for job in doomed:
        finding.require(job.status == "cancelled", job, "outlived its cancelled parent")
    for job in started:
        for pk in job.params.get("after") or job.params["after_finished"]:
            parent = evidence.jobs[pk]
            has_ended = parent.finished_at and parent.finished_at <= job.runs[0].claimed
            is_enough = parent.status == "succeeded" or "after" not in job.params
            finding.require(has_ended and is_enough, job, "did not wait for", parent)


def idleness(evidence, finding):
    for name, used in evidence.idle_cost.items():
        finding.require(used <= IDLE_BUDGET[name], "an idle processor uses", used, name, "a second")
    finding.examined(len(evidence.idle_cost), "measures of an idle processor's cost")


def processors(evidence, finding):
    for pid, code, expected, output in evidence.exits:
        # Without a database at its start, a processor says so and exits.
        if expected is None and code == 1 and "Serving" not in output:
            is_clear = "database" in output and "Traceback" not in output
            finding.require(is_clear, "processor", pid, "did not start:", output[-300:])
            finding.met(1, "starts refused, with the database out of reach")
            continue
        finding.require(code is not None, "processor", pid, "did not stop")
        finding.require(code in (None, expected), "processor", pid, "exited with", code)
        for line in OWN_FAULT.finditer(output):
            finding.require(False, "processor", pid, "logged:", line[0])
    finding.examined(sum(e.expected == 0 for e in evidence.exits), "processors told to stop")
