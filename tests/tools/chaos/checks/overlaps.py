"""The seventh guarantee."""

from ..evidence import group

PLACES = {
    "the same job": lambda job: job.id if len(job.runs) > 1 else None,
    "the same schedule": lambda job: job.schedule,
    "the same serial key": lambda job: job.serial_key,
}


def overlaps(evidence, finding):
    signals = group(evidence.overruns, lambda overrun: overrun[0])
    for name, place_of in PLACES.items():
        successions = 0
        for jobs in group(evidence.jobs.values(), place_of).values():
            runs = sorted((run for job in jobs for run in job.runs), key=lambda run: run.claimed)
            warnings = [at for job in jobs for _, at in signals[job.id]]
            successions += max(len(runs) - 1, 0)
            for earlier, later in _overlapping(runs):
                if not evidence.was_frozen(earlier):
                    finding.require(False, later, "overlaps", earlier, "of", name)
                    continue
                is_announced = any(earlier.claimed < at <= later.start for at in warnings)
                finding.require(
                    is_announced, later, "overlaps the frozen", earlier, "with no possible_overrun"
                )
                finding.met(is_announced, "frozen runs overlapped, after possible_overrun")
        finding.examined(successions, f"runs that followed another of {name}")
    _stops(evidence, finding)


def _overlapping(runs):
    """Each run that the next ones did not wait for, with the first of those to start."""
    for place, run in enumerate(runs):
        rivals = []
        for other in runs[place + 1 :]:
            if other.claimed >= run.end:
                break
            if other.start < run.end:
                rivals.append(other)
        if rivals:
            yield run, min(rivals, key=lambda other: other.start)


def _stops(evidence, finding):
    """An attempt that its own processor records has ended by then."""
    stopped = 0
    for job in evidence.jobs.values():
        for attempt in job.history:
            if attempt.status == "failed" or attempt.lost_its_processor:
                continue
            for run in job.runs:
                if run.attempt == attempt.number:
                    stopped += 1
                    finding.require(run.end <= attempt.finished_at, run, "outlived its attempt")
    finding.examined(stopped, "stopped runs, which must end before their attempts do")
