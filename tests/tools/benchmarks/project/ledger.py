"""When each job started and how often, in memory that every process of a trial shares.

An entry is two stores and no system call, whichever system runs the job.
"""

import functools
import mmap
import os
import time
from pathlib import Path

CAPACITY = 4_000_000


class Ledger:
    def __init__(self, path):
        self.path = path
        with open(path, "a+b") as file:
            file.truncate(CAPACITY * 9)
            self.calls = mmap.mmap(file.fileno(), 0)
        self.starts = memoryview(self.calls)[CAPACITY:].cast("d")

    def enter(self, n):
        self.starts[n] = time.time()
        self.calls[n] += 1

    def first_uncalled(self, start, stop):
        """The lowest job from `start` on that has not been called, or else `stop`."""
        found = self.calls.find(b"\0", start, stop)
        return stop if found < 0 else found

    def called(self, stop):
        return stop - self.calls[:stop].count(0)

    def check_ran_once(self, stop):
        if wrong := stop - self.calls[:stop].count(1):
            raise AssertionError(f"{wrong:,} of {stop:,} jobs did not run exactly once")

    def clear(self):
        self.calls[:CAPACITY] = bytes(CAPACITY)


@functools.cache
def current():
    return Ledger(Path(os.environ["BENCH_TRIAL"], "ledger"))
