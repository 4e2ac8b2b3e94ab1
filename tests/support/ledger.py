"""What handlers really did, kept outside the database so that no rollback or crash can hide it."""

import functools
import inspect
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

from .waiting import wait_until

ENVIRONMENT_VARIABLE = "TEST_LEDGER"


@dataclass(frozen=True)
class Entry:
    event: str
    job: int | None
    method: str | None
    attempt: int | None
    pid: int
    time: float
    data: dict


def _ledger_path():
    return os.environ.get(ENVIRONMENT_VARIABLE)


def record(event, job=None, **data):
    """Add an entry to the running test's ledger, if it has one, from any process or thread."""
    if not (path := _ledger_path()):
        return
    about = [job.pk, job.method, job.attempt] if job else [None] * 3
    line = json.dumps([event, *about, os.getpid(), time.time(), data], default=str)
    # One unbuffered append, so that lines never mix and a SIGKILL loses none.
    with open(path, "ab", buffering=0) as file:
        file.write(f"{line}\n".encode())


def recorded(handle):
    """Make a sync or async handler record "start", and "end" however it ends, unless killed."""

    def wrapper(job):
        record("start", job)
        try:
            return handle(job)
        finally:
            record("end", job)

    async def async_wrapper(job):
        record("start", job)
        try:
            return await handle(job)
        finally:
            record("end", job)

    is_async = inspect.iscoroutinefunction(handle)
    return functools.wraps(handle)(async_wrapper if is_async else wrapper)


def is_gate_open(name="gate"):
    return os.path.exists(f"{_ledger_path()}.{name}")


class Ledger:
    """The test's side of the ledger."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()
        self._entries = []
        self._offset = 0

    def entries(self, event=None, job=None, **fields):
        """The entries so far, oldest first. `job` is a job or an id; `fields` are Entry's."""
        with self.path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if line.endswith(b"\n"):
                    self._entries.append(Entry(*json.loads(line)))
                    self._offset += len(line)
        fields |= {"event": event, "job": getattr(job, "pk", job)}
        found = list(self._entries)
        for name, value in fields.items():
            if value is not None:
                found = [entry for entry in found if getattr(entry, name) == value]
        return found

    def count(self, event=None, job=None, **fields):
        return len(self.entries(event, job, **fields))

    def wait(self, event, job=None, *, count=1, timeout=30, **fields):
        """Wait for the `count`th matching entry, and return it."""
        __tracebackhide__ = True
        message = f"{count} of {event!r} in the ledger (job {job}, {fields})"
        wait_until(lambda: self.count(event, job, **fields) >= count, timeout, message)
        return self.entries(event, job, **fields)[count - 1]

    def peak(self, **fields):
        """The most handlers that were between "start" and "end" at once."""
        running = most = 0
        for entry in self.entries(**fields):
            running += {"start": 1, "end": -1}.get(entry.event, 0)
            most = max(most, running)
        return most

    def open_gate(self, name="gate"):
        """Let the handlers that wait at this gate go on."""
        Path(f"{self.path}.{name}").touch()
