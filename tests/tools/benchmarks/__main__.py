"""Benchmark this project beside its peers, on one PostgreSQL at its defaults with fsync on.

Progress goes to standard error, the table to standard output, and figures to .cache/benchmarks/.
django-ox needs Python 3.12 or later; in an older environment it is shown as not installed.
"""

import argparse
import contextlib
import math
import signal
import sys
from datetime import UTC, datetime
from fnmatch import fnmatch

from tests.support.servers import ROOT

from . import chart, table
from .lab import Lab
from .results import DIRECTORY, Results, describe_machine
from .runner import run_family
from .scenarios import FAMILIES

EVERYTHING = [scenario for family in FAMILIES.values() for scenario in family]
SYSTEMS = sorted({trial.system.name for scenario in EVERYTHING for trial in scenario.trials})
CHART = ROOT / "docs" / "performance.svg"


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.tools.benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a family, a scenario or a glob (default: all)")
    add("--repeat", type=int, default=3, metavar="N", help="samples for each median (default: 3)")
    add("--scale", type=float, default=1, metavar="F", help="multiply every number of jobs")
    add("--only", action="append", type=str.lower, choices=SYSTEMS, help="run only this system")
    add("--profile", action="store_true", help="sample with py-spy, and save no figures")
    add("--keep", action="store_true", help="leave the server up at the end, until Ctrl-C")
    add("--list", action="store_true", help="name the families and their scenarios")
    add("--report", action="store_true", help="run nothing, and print the saved figures")
    add("--chart", action="store_true", help="draw docs/performance.svg from the saved figures")
    options = parser.parse_args()
    if options.repeat < 1 or not 0 < options.scale < math.inf:
        parser.error("--repeat and --scale must be above 0")
    if options.scale > 3:
        parser.error("--scale is at most 3, which fills the ledger")
    if options.chart and (options.scale != 1 or options.profile):
        parser.error("--chart draws full-size figures only. Leave out --scale and --profile.")
    for name in options.names:
        if not any(select([name]).values()):
            parser.error(f"no family or scenario matches {name!r}. See --list.")
    options.started = datetime.now(UTC).isoformat(timespec="seconds")
    return options


def select(names):
    def matches(name):
        return not names or any(fnmatch(name, pattern.lower()) for pattern in names)

    return {
        family: [scenario for scenario in scenarios if matches(family) or matches(scenario.name)]
        for family, scenarios in FAMILIES.items()
    }


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options = parse_options()
    families = select(options.names)
    if options.list:
        for family, scenarios in families.items():
            for scenario in scenarios:
                print(f"{family:11} {scenario.name:30} {scenario.title}")
        return 0

    DIRECTORY.mkdir(parents=True, exist_ok=True)
    results = Results(options.scale)
    failures = 0
    with contextlib.nullcontext() if options.report else Lab(options.scale) as lab:
        if lab:
            results.machine = describe_machine(lab.postgres)
            for scenarios in families.values():
                failures += run_family(lab, scenarios, results, options)
                if not options.profile:
                    results.save()
        chosen = [scenario for scenarios in families.values() for scenario in scenarios]
        print(table.markdown(chosen, results), flush=True)
        if options.chart:
            CHART.write_text(chart.svg(EVERYTHING, results))
        if lab and options.keep:
            print(f"The last trial's tables: psql {lab.postgres.url('trial')}", file=sys.stderr)
            with contextlib.suppress(KeyboardInterrupt):
                signal.pause()
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
