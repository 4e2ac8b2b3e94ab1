"""The first six guarantees."""

import re
from collections import Counter
from itertools import pairwise

from ..evidence import group
from ..project.methods import BACKOFF_MS, SCHEDULES, SNOOZE_MS, options_of
from ..project.trail import Event
from .finding import peak

FINAL = {"succeeded", "failed", "timed-out", "cancelled"}
SIGNATURE = re.compile(r"signed by run (\d+)")


def transactions(evidence, finding):
    stored = Counter(job.params.get("batch") for job in evidence.jobs.values() if not job.original)
    noted, keys = set(evidence.notes.get(None, ())), set()
    fates = Counter(transaction.fate for transaction in evidence.transactions)
    finding.examined(fates["committed"], "transactions committed")
    finding.examined(fates["rolled back"], "transactions rolled back or cut short")
    finding.met(fates["unknown"], "transactions whose COMMIT got no reply")
    for number, fate, size, key in evidence.transactions:
        has_committed = number in noted if fate == "unknown" else fate == "committed"
        found, expected = stored[number], size if has_committed else 0
        finding.require(
            found == expected, f"transaction {number} ({fate}) left {found} jobs, not {expected}"
        )
        if has_committed:
            keys.add(key)
    keyed = Counter(job.idempotency_key for job in evidence.of("idempotent"))
    finding.examined(len(keys), "idempotency keys")
    for key in keys | keyed.keys():
        finding.require(keyed[key] == (key in keys), key, "has", keyed[key], "jobs")
    for run in evidence.runs:
        finding.require(run.job in evidence.jobs, run, "has no row")


def due_times(evidence, finding):
    counts = Counter()
    for job in evidence.jobs.values():
        for run, due, kind in _dues(job, evidence):
            counts[kind] += 1
            finding.require(run.start >= due, run, "started", due - run.start, "µs early")
    for kind in ("delayed jobs", "ticks", "retries", "snoozed jobs"):
        finding.examined(counts[kind], f"starts of {kind}")


def _dues(job, evidence):
    for place, run in enumerate(job.runs):
        if "due" in job.params:
            yield run, job.params["due"], "delayed jobs"
        if job.tick:
            yield run, job.tick, "ticks"
        for attempt in () if evidence.requests["retry", job.id] else job.history:
            if attempt.number == run.attempt - 1:
                yield run, attempt.finished_at + BACKOFF_MS * 1000, "retries"
        before = job.runs[place - 1]
        if place and before.last_event == Event.SNOOZED and before.attempt == run.attempt:
            yield run, before.end + SNOOZE_MS * 1000, "snoozed jobs"


def starts(evidence, finding):
    counts = Counter()
    for job in evidence.jobs.values():
        retries = options_of(job.method)["retries"]
        counts[bool(retries)] += 1
        counted = [run.attempt for run in job.runs if run.last_event != Event.SNOOZED]
        allowed = 1 + retries + evidence.requests["retry", job.id]
        finding.require(
            len(counted) <= allowed, job, "started", len(counted), "times, and may", allowed
        )
        # A start that its row does not count would be a duplicate, given enough failures.
        is_counted = len(set(counted)) == len(counted) and max(counted, default=0) <= job.attempt
        finding.require(is_counted, job, "counts", job.attempt, "attempts, and started", counted)
        counts["again"] += len(job.runs) > 1
    finding.examined(counts[False], "jobs with no retries")
    finding.examined(counts[True], "jobs with retries")
    finding.examined(counts["again"], "jobs that started again, by a retry, Snooze or retry()")


def endings(evidence, finding):
    jobs = evidence.jobs
    finding.examined(len(jobs), "jobs")
    for job in jobs.values():
        if job.status == "blocked" and "after" in job.params:
            parents = {jobs[parent].status for parent in job.params["after"]}
            finding.require(parents & {"failed", "timed-out"}, job, "waits for nothing")
            finding.met(1, "jobs rightly blocked by a failure")
        elif job.status == "cancelled":
            causes = [job.id, *job.params.get("after", [])]
            finding.require(
                any(evidence.requests["cancel", pk] for pk in causes), "nobody cancelled", job
            )
        elif job.status in ("failed", "timed-out"):
            has_used_all = job.attempt > options_of(job.method)["retries"]
            finding.require(has_used_all, job, "was given up after attempt", job.attempt)
        else:
            finding.require(job.status in FINAL, job, "never ended")
    _follow_ups(evidence, finding)
    _doubts(evidence, finding)
    _unstarted_attempts(evidence, finding)


def _follow_ups(evidence, finding):
    follow_ups = Counter(job.original for job in evidence.jobs.values())
    owed = 0
    for job in evidence.jobs.values():
        is_owed = job.status == "timed-out" and "handle_timeout" in options_of(job.method)
        owed += is_owed
        finding.require(follow_ups[job.id] == is_owed, job, "has", follow_ups[job.id], "follow-ups")
    finding.examined(owed, "timed-out jobs that were owed a handle_timeout")


def _doubts(evidence, finding):
    """Jobs that were running together on one worker, and that all ended as timed out."""
    doubtful = [
        job
        for job in evidence.jobs.values()
        if job.status == "timed-out" and job.history and not options_of(job.method)["retries"]
    ]
    finding.examined(len(doubtful), "jobs with no retries left in doubt")
    for (pid, worker), jobs in group(doubtful, lambda job: (job.processor, job.worker)).items():
        most, _ = peak((job.history[-1].started_at, job.history[-1].finished_at) for job in jobs)
        finding.require(
            most <= evidence.slots[pid],
            f"worker {worker} of processor {pid} left {most} of the jobs {[j.id for j in jobs]}",
            f"in doubt at once, with {evidence.slots[pid]} slots",
        )


def _unstarted_attempts(evidence, finding):
    """Only a lost host may spend attempts that never had a slot, and only first ones."""
    ahead, together = 0, Counter()
    for job in evidence.jobs.values():
        options = options_of(job.method)
        for attempt in job.history:
            if any(run.attempt == attempt.number for run in job.runs):
                continue
            if attempt.lost_its_processor and attempt.number == 1 and options["retries"]:
                ahead += 1
                continue
            # An atomic attempt fails if its transaction cannot begin.
            is_explained = attempt.status != "failed" or options.get("atomic")
            finding.require(is_explained, job, "failed without starting:", attempt.error)
            together[attempt.finished_at] += 1
    finding.met(ahead, "first attempts that a lost host cost, unstarted")
    finding.met(together.total(), "attempts that were lost between claim and start")
    slots = max(evidence.slots.values(), default=0)
    for at, count in together.items():
        finding.require(count <= slots, count, "attempts were spent unstarted at", at)


def fencing(evidence, finding):
    """Runs sign what they return and raise, so a row shows which attempt wrote to it."""
    late = signed = 0
    for job in evidence.jobs.values():
        has_succeeded = job.status == "succeeded"
        numbers = [attempt.number for attempt in job.history]
        ended = job.attempt - (has_succeeded or job.status == "running")
        finding.require(
            numbers == list(range(1, ended + 1)),
            *(job, "is at attempt", job.attempt, "and has unsuccessful attempts", numbers),
        )
        if has_succeeded:
            signed += 1
            is_own = _signed(job, job.result, job.attempt, Event.RETURNED)
            finding.require(is_own, job, "has the result of run", job.result, "of another attempt")
        for attempt in job.history:
            if signature := SIGNATURE.search(attempt.error):
                signed += 1
                is_own = _signed(job, int(signature[1]), attempt.number, Event.RAISED)
                finding.require(is_own, job, "has a stranger's error in attempt", attempt.number)
            late += any(
                run.attempt == attempt.number and run.end > attempt.finished_at for run in job.runs
            )
    finding.examined(signed, "results and errors traced to their attempts")
    finding.examined(late, "runs that went on after their claims were taken")


def _signed(job, start, attempt, event):
    return any((r.start, r.attempt, r.last_event) == (start, attempt, event) for r in job.runs)


def ticks(evidence, finding):
    runs = group(evidence.of("tick"), lambda job: job.schedule)
    for name, (interval_ms, _, catch_up) in SCHEDULES.items():
        interval = interval_ms * 1000
        counts = Counter(job.tick for job in runs[name])
        finding.examined(len(counts), f'ticks every {interval_ms} ms, catch_up "{catch_up}"')
        for tick, count in counts.items():
            finding.require(count == 1, "tick", tick, "of", name, "made", count, "jobs")
            finding.require(tick % interval == 0, "tick", tick, "of", name, "is off the grid")
        for tick, later in pairwise(sorted(counts) if catch_up == "all" else ()):
            finding.require(later - tick <= interval, name, "skipped the tick after", tick)
