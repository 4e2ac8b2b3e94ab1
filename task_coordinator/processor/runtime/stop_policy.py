"""When a running job must stop, and when its worker must die. These are pure functions.

A job is interrupted at `Stop.at`, and its process is killed at `Stop.kill_at` if it is still there.
Losing the lease stops only a job that another processor may replace, and that one is dead before
the lease ends. All times are from `time.monotonic`, which the processes of a host share.
"""

from collections.abc import Sequence
from enum import IntEnum
from math import inf
from typing import NamedTuple

#: Seconds between interrupting a handler and killing its process.
GRACE = 2.0
#: Seconds after an abort until a worker is given up: its handlers' grace, and as long to record.
EXIT_AFTER_ABORT = 2 * GRACE


class StopReason(IntEnum):
    TIMEOUT = 1
    CANCEL = 2
    SHUTDOWN = 3
    LEASE = 4


class Run(NamedTuple):
    """The job in a slot."""

    slot: int
    job: int
    token: int
    claimed: float
    deadline: float
    #: From when another run could start in its place, were its claim lost.
    replaceable_at: float


class LeaseTimes(NamedTuple):
    """The lease has held since `good_since`. Before that, it lapsed at `lapsed_at`."""

    good_since: float = 0
    #: Replaceable jobs are interrupted at this time, and are dead `grace` seconds later.
    good_until: float = 0
    lapsed_at: float = 0
    grace: float = 0


class StopOrder(NamedTuple):
    """The job's row says that it was cancelled, or that its claim was taken."""

    reason: StopReason
    since: float


class Stop(NamedTuple):
    at: float
    kill_at: float
    reason: StopReason
    run: Run
    #: From when another job may start in its place, so that it must die whatever else does.
    replaced_at: float


def stop_of(run: Run, lease: LeaseTimes, abort_at: float, order: StopOrder | None) -> Stop:
    """`abort_at` is when the processor's shutdown stops waiting for jobs."""
    has_lapsed_since = max(run.claimed, run.replaceable_at) < lease.good_since
    lost_at = lease.lapsed_at if has_lapsed_since else lease.good_until
    causes = [(run.deadline, StopReason.TIMEOUT), (abort_at, StopReason.SHUTDOWN)]
    if order and order.reason is StopReason.CANCEL:
        causes.append((order.since, StopReason.CANCEL))
    elif order:
        lost_at = min(lost_at, order.since)
    lost_at = max(lost_at, run.replaceable_at - lease.grace)
    at, reason = min(*causes, (lost_at, StopReason.LEASE))
    replaced_at = lost_at + lease.grace
    return Stop(at, min(at + GRACE, replaced_at), reason, run, replaced_at)


class StuckWorker(NamedTuple):
    """A worker with handlers that are past their kill time."""

    overdue: Sequence[Stop]
    slots: int
    running: int
    #: Whether it had already been told to start no more jobs.
    was_draining: bool
    #: Whether it holds outcomes of other jobs that are not recorded yet.
    has_outcomes: bool


def kill_time(worker: StuckWorker, now: float) -> float:
    """It is killed once that can harm no other job, or once waiting would do more harm."""
    if worker.slots == 1 or any(stop.replaced_at <= now for stop in worker.overdue):
        return now
    if worker.was_draining and len(worker.overdue) == worker.running:
        return now + GRACE if worker.has_outcomes else now
    return inf
