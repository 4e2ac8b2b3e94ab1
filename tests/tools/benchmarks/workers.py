"""Starts and stops a system's processes, and profiles them on request."""

import collections
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.servers import ROOT
from tests.support.waiting import wait_until

LIBC = ctypes.CDLL(None)


class Workers:
    def __init__(self, commands):
        self.commands = commands
        self.log = Path(os.environ["BENCH_TRIAL"], "workers.log")

    def __enter__(self):
        with open(self.log, "ab") as log:
            self.parents = [
                psutil.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
                for command in self.commands
            ]
        return self

    def __exit__(self, kind, error, trace):
        everyone = self.processes()
        for parent in self.parents:
            if parent.poll() is None:
                parent.terminate()
        if error is not None:
            error.add_note(f"The workers' log ends:\n{self.log.read_text()[-2000:]}")
        psutil.wait_procs(self.parents, timeout=3)
        for process in everyone:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def processes(self):
        alive = [parent for parent in self.parents if parent.poll() is None]
        return alive + [child for parent in alive for child in parent.children(recursive=True)]

    def wait(self, condition, message, timeout=30, interval=0.002):
        """Like `wait_until`, but fails at once when a process exits."""

        def check():
            for parent in self.parents:
                if parent.poll() is not None:
                    raise AssertionError(f"A worker exited with code {parent.returncode}")
            return condition()

        return wait_until(check, timeout, message, interval=interval)

    def wait_quiet(self):
        """Wait for a tenth of a second in which no process is still loading its code."""

        def is_quiet():
            before = cpu_seconds(self.processes())
            time.sleep(0.1)
            return cpu_seconds(self.processes()) - before < 0.015

        self.wait(is_quiet, "the workers to go idle")


def cpu_seconds(processes):
    """From each process's own clock, since psutil's figures move in steps of 10 ms."""
    clock = ctypes.c_int()
    total = 0
    for process in processes:
        if LIBC.clock_getcpuclockid(process.pid, ctypes.byref(clock)) == 0:
            total += time.clock_gettime(clock.value)
    return total


@contextlib.contextmanager
def profiled():
    """Under --profile, sample this process and its descendants, and print the hottest lines."""
    if not (path := os.environ.get("BENCH_PROFILE")):
        yield
        return
    spy = Path(sys.executable).with_name("py-spy")
    options = ["--subprocesses", "--nonblocking", "--rate=200", "--format=raw", f"--output={path}"]
    sampler = subprocess.Popen(
        [spy, "record", f"--pid={os.getpid()}", *options], stdout=subprocess.DEVNULL
    )
    try:
        yield
    finally:
        sampler.send_signal(signal.SIGINT)
        sampler.wait()
    if not Path(path).exists():
        raise RuntimeError("py-spy wrote no profile. It needs the right to trace its parent.")
    lines = collections.Counter()
    for row in Path(path).read_text().splitlines():
        stack, _, samples = row.rpartition(" ")
        # The trial's own sleeps are often mistaken for work.
        if "tests/support/waiting.py" not in stack:
            lines[stack.rpartition(";")[2]] += int(samples)
    for line, samples in lines.most_common(20):
        print(f"    {samples / lines.total():6.1%}  {line}", file=sys.stderr)
    print(f"    Whole stacks: {path}", file=sys.stderr, flush=True)
