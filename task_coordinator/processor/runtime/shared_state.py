"""Memory that a worker shares with its supervisor, so that neither wakes the other for each job.

Times are from `time.monotonic`, which all processes of a host share. Both sides work out from the
shared when a job must stop, so either one is enough when the other is stuck.
"""

from __future__ import annotations

import time
from enum import IntEnum
from math import inf
from struct import Struct
from typing import Any, NamedTuple

#: Seconds between interrupting a handler and killing its process.
GRACE = 2.0
#: The most jobs that a worker claims ahead.
MOST_PREFETCHED = 2000
MOST_SLOTS = 10_000

# A record begins and ends with its job's id, so that a reader can tell one that is half written.
_JOB = Struct("=qqdddq")  # id, token, claimed, deadline, replaceable_at, id
_ORDER = Struct("=qqdqq")  # id, token, since, reason, id
_SLOT_SIZE = _JOB.size + _ORDER.size
_NUMBERS_SIZE, _FAULT_SIZE = 16 * 8, 1024
_HEADER_SIZE = _NUMBERS_SIZE + _FAULT_SIZE


class Reason(IntEnum):
    TIMEOUT = 1
    CANCEL = 2
    SHUTDOWN = 3
    LEASE = 4


class Stop(NamedTuple):
    """When the job in a slot is to be interrupted, when it is to be killed, and why."""

    at: float
    kill_at: float
    reason: Reason
    slot: int
    job: int
    token: int
    #: From when another job may start in its place, so that it must die whatever else does.
    replaced_at: float


class _Number:
    def __init__(self, index: int) -> None:
        self.index = index

    def __get__(self, shared: SharedState, owner: object = None) -> float:
        return shared.header[self.index]

    def __set__(self, shared: SharedState, value: float) -> None:
        shared.header[self.index] = value


class SharedState:
    # The lease has held without a break since `good_since`. Before that it lapsed at `lapsed_at`.
    good_since = _Number(0)
    good_until = _Number(1)
    lapsed_at = _Number(2)
    lease_grace = _Number(3)
    #: The processor has been asked to stop; from `abort_at`, if set, so are the jobs.
    stopping = _Number(4)
    abort_at = _Number(5)
    #: This worker starts no more jobs.
    draining = _Number(6)
    booted = _Number(7)
    busy = _Number(8)
    done = _Number(9)
    #: When the worker's own watch last ran.
    watched_at = _Number(10)
    #: Its dispatcher cannot use the database just now, or has met a fault of our own.
    is_unwell = _Number(11)
    has_died = _Number(12)

    def __init__(self, memory: Any, slots: int) -> None:
        self.slots = slots
        self._memory = view = memoryview(memory).cast("B")
        self.header = view[:_NUMBERS_SIZE].cast("d")
        self._fault = view[_NUMBERS_SIZE:_HEADER_SIZE]
        #: The id of each job that has started and whose outcome is not recorded yet, or zero.
        self.cells = view[_HEADER_SIZE + slots * _SLOT_SIZE :].cast("q")
        self._last_look = self._spared_until = 0.0

    @staticmethod
    def size(slots: int) -> int:
        return _HEADER_SIZE + slots * _SLOT_SIZE + 2 * (slots + MOST_PREFETCHED) * 8

    @property
    def fault(self) -> str:
        """What the database keeps refusing this worker, for the supervisor to report."""
        return bytes(self._fault).partition(b"\0")[0].decode(errors="ignore")

    @fault.setter
    def fault(self, text: str) -> None:
        self._fault[:] = text.encode(errors="replace")[:_FAULT_SIZE].ljust(_FAULT_SIZE, b"\0")

    def may_start(self, claimed: float, now: float) -> bool:
        header = self.header  # It runs for every job: draining, good_since, good_until.
        return not header[6] and header[0] <= claimed and now < header[1]

    def occupy(
        self,
        slot: int,
        job: int,
        token: int,
        claimed: float,
        deadline: float,
        replaceable_at: float,
    ) -> None:
        offset = _HEADER_SIZE + slot * _SLOT_SIZE
        _JOB.pack_into(self._memory, offset, job, token, claimed, deadline, replaceable_at, job)

    def vacate(self, slot: int) -> None:
        self.occupy(slot, 0, 0, 0, inf, inf)

    def order_stop(self, stop: Stop, reason: Reason) -> None:
        offset = _HEADER_SIZE + stop.slot * _SLOT_SIZE + _JOB.size
        if _ORDER.unpack_from(self._memory, offset)[:2] != (stop.job, stop.token):
            order = (stop.job, stop.token, time.monotonic(), reason, stop.job)
            _ORDER.pack_into(self._memory, offset, *order)

    def stops(self) -> list[Stop]:
        """One for each occupied slot."""
        return [stop for slot in range(self.slots) if (stop := self.stop_of(slot))]

    def stop_of(self, slot: int) -> Stop | None:
        offset = _HEADER_SIZE + slot * _SLOT_SIZE
        job, token, claimed, deadline, replaceable_at, _ = self._read(_JOB, offset)
        if not job:
            return None
        grace = self.lease_grace
        # A job that nothing could start in the place of runs on without a lease.
        lost_at = (
            self.lapsed_at if max(claimed, replaceable_at) < self.good_since else self.good_until
        )
        causes = [(deadline, Reason.TIMEOUT), (self.abort_at or inf, Reason.SHUTDOWN)]
        *target, since, reason, _ = self._read(_ORDER, offset + _JOB.size)
        if target == [job, token] and reason == Reason.CANCEL:
            causes.append((since, Reason.CANCEL))
        elif target == [job, token]:
            lost_at = min(lost_at, since)
        lost_at = max(lost_at, replaceable_at - grace)
        at, reason = min(*causes, (lost_at, Reason.LEASE))
        replaced_at = lost_at + grace
        return Stop(at, min(at + GRACE, replaced_at), reason, slot, job, token, replaced_at)

    def overdue(self, stops: list[Stop], now: float) -> list[Stop]:
        """Those past their kill time. After a freeze, handlers first get a moment to stop."""
        if now - self._last_look > 1:
            self._spared_until = now + 0.5
        self._last_look = now
        return [stop for stop in stops if max(stop.kill_at, self._spared_until) <= now]

    def started(self) -> set[int]:
        return set(self.cells) - {0}

    def _read(self, record: Struct, offset: int) -> tuple[Any, ...]:
        """A record that the other process is writing just now reads as empty."""
        values = record.unpack_from(self._memory, offset)
        is_whole = values[0] == values[-1] and values == record.unpack_from(self._memory, offset)
        return values if is_whole else (0,) * len(values)
