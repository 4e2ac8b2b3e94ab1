"""Takes the trials of a family in turns, so that a drifting machine treats them alike."""

import os
import re
import sys
import time
from dataclasses import dataclass, field
from functools import partial

from .lab import TrialError
from .results import DIRECTORY
from .scenario import Trial
from .table import number


@dataclass
class Series:
    trial: Trial
    title: str
    values: list = field(default_factory=list)
    error: str | None = None


def run_family(lab, scenarios, results, options):
    """Measure and record. Returns how many trials failed."""
    all_series = []
    for scenario in scenarios:
        for trial in scenario.trials:
            wanted = not options.only or trial.system.name in options.only
            is_new = all(series.trial != trial for series in all_series)
            if wanted and is_new and trial.system.is_installed():
                all_series.append(Series(trial, f"{scenario.name}: {trial.name}"))

    for turn in range(options.repeat):
        for series in all_series:
            if not series.error and not (turn and series.trial.once):
                take_sample(lab, series, options)

    for scenario in scenarios:
        for trial in scenario.trials:
            for series in all_series:
                if series.trial == trial:
                    samples = [v[scenario.figure] if scenario.figure else v for v in series.values]
                    entry = {"samples": samples, "error": series.error, "run": options.started}
                    results.record(scenario, trial, **entry)
    return sum(bool(series.error) for series in all_series)


def take_sample(lab, series, options):
    trial = series.trial
    jobs = max(round(trial.jobs * options.scale), min(trial.jobs, 10))
    if options.profile:
        name = re.sub(r"\W+", "-", series.title)
        os.environ["BENCH_PROFILE"] = str(DIRECTORY / f"{name}.stacks")
    start = time.monotonic()
    try:
        value = lab.run(trial.system, partial(trial.measure, trial.system, jobs, **trial.arguments))
    except TrialError as error:
        series.error = str(error)
        outcome = f"failed\n{error}"
    else:
        series.values.append(value)
        figures = value if isinstance(value, dict) else {"": value}
        outcome = ", ".join(f"{name} {number(each)}".strip() for name, each in figures.items())
    print(f"[{time.monotonic() - start:4.1f} s] {series.title}: {outcome}", file=sys.stderr)
