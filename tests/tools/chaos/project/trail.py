"""The handlers' ledger. It takes two entries for every job, so it is binary.

Times are microseconds since the epoch. Everything runs on one machine, so this clock is also the
database's. A run is named by the time of its start.
"""

import functools
import os
import time
from enum import IntEnum
from struct import Struct

ENVIRONMENT_VARIABLE = "CHAOS_TRAIL"
# Event, job, attempt, pid, run, time. An entry never straddles a page, so no SIGKILL can tear it.
ENTRY = Struct("=6q16x")


class Event(IntEnum):
    #: Its time is that of the claim.
    START = 1
    #: A killed run writes no end, so a run is known to have lasted until its last entry.
    ALIVE = 2
    RETURNED = 3
    RAISED = 4
    SNOOZED = 5
    OVERRUN = 6


def now():
    return time.time_ns() // 1000


def microseconds(instant):
    return round(instant.timestamp() * 1e6)


@functools.cache
def _file():
    return os.open(os.environ[ENVIRONMENT_VARIABLE], os.O_WRONLY | os.O_APPEND), os.getpid()


def write(event, job, run, at=None):
    descriptor, pid = _file()
    os.write(descriptor, ENTRY.pack(event, job.id, job.attempt, pid, run, at or now()))


def start(job):
    run = now()
    write(Event.START, job, run, microseconds(job.started_at))
    return run
