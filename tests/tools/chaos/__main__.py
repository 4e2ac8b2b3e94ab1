"""Runs jobs through a storm of faults, and checks every guarantee. Exits 1 unless all held."""

import argparse
import pickle
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

from .checks import CHECKS, judge
from .cluster import TINY_BATCH
from .faults import FAULTS
from .runner import run
from .sabotage import SABOTAGES

JOBS_A_SECOND = 2500
# A schedule keeps its last 1,000 runs, and the checker needs them all.
MOST_SECONDS = 180


def between(least, most):
    def number(text):
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"write a number from {least} to {most:,}")
        return int(text)

    return number


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.tools.chaos", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=secrets.randbelow(10**6), metavar="N", help="default: random")
    add(
        "--seconds",
        type=between(1, MOST_SECONDS),
        default=60,
        metavar="N",
        help=f"how long the storm lasts: 60 by default, {MOST_SECONDS} at most",
    )
    add(
        "--jobs",
        type=between(1, 5_000_000),
        metavar="N",
        help=f"the least number of jobs; default: {JOBS_A_SECOND:,} for each second",
    )
    add("--fault", action="append", choices=FAULTS, help="inject only these; default: all")
    add("--sabotage", choices=SABOTAGES, help="break the package, to see the checker object")
    add(
        "--batch-size",
        type=between(1, 10**6),
        default=TINY_BATCH,
        metavar="N",
        help=f"the most rows of any batch: {TINY_BATCH} by default, so that loops need several",
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    seed, seconds = arguments.seed, arguments.seconds
    jobs = arguments.jobs or JOBS_A_SECOND * seconds
    directory = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"Seed {seed}: {jobs:,} jobs in {seconds} s. Logs are in {directory}.", flush=True)
    names, sabotage = arguments.fault or [*FAULTS], SABOTAGES.get(arguments.sabotage)
    evidence, hits = run(directory, seed, seconds, jobs, names, sabotage, arguments.batch_size)

    findings = [judge(check, evidence) for check in CHECKS]
    print("\nFaults", *(f"{hits[name]:>12,} {name}" for name in names), sep="\n")
    print(*findings, sep="\n")
    totals = f"{len(evidence.jobs):,} jobs, {len(evidence.runs):,} starts, {hits.total():,} faults"
    if all(finding.verdict == "held" for finding in findings):
        print(f"\nSeed {seed}: {totals}. Every promise held.")
        shutil.rmtree(directory)
        return 0
    (directory / "evidence.pickle").write_bytes(pickle.dumps(evidence))
    print(f"\nSeed {seed}: {totals}. FAILED. The logs and the evidence are in {directory}.")
    return 1


if __name__ == "__main__":
    sys.exit(main())
