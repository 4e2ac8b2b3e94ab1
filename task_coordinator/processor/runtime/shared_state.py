"""Memory that a worker shares with its supervisor, so that neither wakes the other for each job.

There are no locks, since either process may be frozen or killed at any instruction. Instead:

- The supervisor writes the lease's times, the shutdown's deadline, and orders to stop a job.
- The worker writes its phase, which job each slot runs, and which jobs have started.
- Either may ask the worker to drain. That request is never taken back.
- A number is written in one store. A record of several begins and ends with its job's id and is
  read twice, so one that is half written reads as empty.

Both sides work out from these when a job must stop, so either one is enough when the other is
stuck. After a crash, the started jobs time out, and the worker's other claims are handed back.
"""

from __future__ import annotations

import time
from math import inf
from struct import Struct
from typing import Any

from task_coordinator.processor.runtime.phases import Phase
from task_coordinator.processor.runtime.stop_policy import (
    LeaseTimes,
    Run,
    Stop,
    StopOrder,
    StopReason,
    stop_of,
)

MOST_PREFETCHED = 2000
MOST_SLOTS = 10_000

(
    _GOOD_SINCE, _GOOD_UNTIL, _LAPSED_AT, _LEASE_GRACE, _DRAIN, _SHUT_DOWN, _ABORT_AT,
    _PHASE, _IS_BUSY, _IS_UNWELL, _WATCHED_AT, _NUMBERS,
) = range(12)  # fmt: skip
_FAULT_SIZE = 1024
_HEADER_SIZE = 8 * _NUMBERS + _FAULT_SIZE
_RUN = Struct("=qqdddq")  # id, token, claimed, deadline, replaceable_at, id
_ORDER = Struct("=qqdqq")  # id, token, since, reason, id
_SLOT_SIZE = _RUN.size + _ORDER.size


class _Number:
    def __init__(self, index: int) -> None:
        self._index = index

    def __get__(self, shared: SharedState, owner: object = None) -> float:
        return shared.numbers[self._index]

    def __set__(self, shared: SharedState, value: float) -> None:
        shared.numbers[self._index] = value


class SharedState:
    #: Whether the worker holds a job, or has sent a claim whose reply it has not seen.
    is_busy = _Number(_IS_BUSY)
    #: Whether its dispatcher cannot use the database just now.
    is_unwell = _Number(_IS_UNWELL)
    #: When its watch thread last ran.
    watched_at = _Number(_WATCHED_AT)

    def __init__(self, memory: Any, slots: int) -> None:
        self.slots = slots
        self._memory = view = memoryview(memory).cast("B")
        self.numbers = view[: 8 * _NUMBERS].cast("d")
        self._fault = view[8 * _NUMBERS : _HEADER_SIZE]
        #: The id of each job that has started and whose outcome is not recorded yet, or zero.
        self.cells = view[_HEADER_SIZE + slots * _SLOT_SIZE :].cast("q")
        self._last_look = self._spared_until = 0.0

    @staticmethod
    def size(slots: int) -> int:
        return _HEADER_SIZE + slots * _SLOT_SIZE + 2 * (slots + MOST_PREFETCHED) * 8

    # Requests to the worker

    def drain(self) -> None:
        """The worker is to start no more jobs, and to exit once it holds none."""
        self.numbers[_DRAIN] = True

    def shut_down(self, abort_at: float = inf) -> None:
        """The whole processor is stopping. From `abort_at`, so are the running jobs."""
        if abort_at < inf:
            self.numbers[_ABORT_AT] = abort_at
        self.numbers[_SHUT_DOWN] = True
        self.drain()

    @property
    def is_draining(self) -> bool:
        return bool(self.numbers[_DRAIN])

    @property
    def is_shutting_down(self) -> bool:
        return bool(self.numbers[_SHUT_DOWN])

    @property
    def abort_at(self) -> float:
        return self.numbers[_ABORT_AT] or inf

    def publish_lease(self, lease: LeaseTimes) -> None:
        # Write `good_until` last, and read it first. A reader that sees the renewed lease then
        # also sees that it had lapsed, and does not start a claim from before the lapse.
        self.numbers[_LEASE_GRACE], self.numbers[_LAPSED_AT] = lease.grace, lease.lapsed_at
        self.numbers[_GOOD_SINCE] = lease.good_since
        self.numbers[_GOOD_UNTIL] = lease.good_until

    def may_start(self, claimed: float, now: float) -> bool:
        numbers = self.numbers
        return (
            not numbers[_DRAIN] and now < numbers[_GOOD_UNTIL] and numbers[_GOOD_SINCE] <= claimed
        )

    def order_stop(self, run: Run, reason: StopReason) -> None:
        offset = _HEADER_SIZE + run.slot * _SLOT_SIZE + _RUN.size
        if _ORDER.unpack_from(self._memory, offset)[:2] != (run.job, run.token):
            order = (run.job, run.token, time.monotonic(), reason, run.job)
            _ORDER.pack_into(self._memory, offset, *order)

    # Reports from the worker

    @property
    def phase(self) -> Phase:
        return Phase(int(self.numbers[_PHASE]))

    @phase.setter
    def phase(self, phase: Phase) -> None:
        self.numbers[_PHASE] = phase

    @property
    def fault(self) -> str:
        """What the database keeps refusing this worker, for the supervisor to report."""
        return bytes(self._fault).partition(b"\0")[0].decode(errors="ignore")

    @fault.setter
    def fault(self, text: str) -> None:
        self._fault[:] = text.encode(errors="replace")[:_FAULT_SIZE].ljust(_FAULT_SIZE, b"\0")

    def occupy(
        self, slot: int, job: int, token: int, claimed: float, deadline: float, replaceable: float
    ) -> None:
        offset = _HEADER_SIZE + slot * _SLOT_SIZE
        _RUN.pack_into(self._memory, offset, job, token, claimed, deadline, replaceable, job)

    def vacate(self, slot: int) -> None:
        self.occupy(slot, 0, 0, 0, inf, inf)

    def started(self) -> set[int]:
        return set(self.cells) - {0}

    # What both sides conclude

    def stops(self) -> list[Stop]:
        """One for each occupied slot."""
        return [stop for slot in range(self.slots) if (stop := self.stop_of(slot))]

    def stop_of(self, slot: int) -> Stop | None:
        offset = _HEADER_SIZE + slot * _SLOT_SIZE
        job, token, claimed, deadline, replaceable_at, _ = self._read(_RUN, offset)
        if not job:
            return None
        *target, since, reason, _ = self._read(_ORDER, offset + _RUN.size)
        order = StopOrder(StopReason(reason), since) if target == [job, token] else None
        lease = LeaseTimes(
            good_until=self.numbers[_GOOD_UNTIL],
            good_since=self.numbers[_GOOD_SINCE],
            lapsed_at=self.numbers[_LAPSED_AT],
            grace=self.numbers[_LEASE_GRACE],
        )
        run = Run(slot, job, token, claimed, deadline, replaceable_at)
        return stop_of(run, lease, self.abort_at, order)

    def overdue(self, stops: list[Stop], now: float) -> list[Stop]:
        """Those past their kill time. After a freeze, handlers first get a moment to stop."""
        if now - self._last_look > 1:
            self._spared_until = now + 0.5
        self._last_look = now
        return [stop for stop in stops if max(stop.kill_at, self._spared_until) <= now]

    def _read(self, record: Struct, offset: int) -> tuple[Any, ...]:
        values = record.unpack_from(self._memory, offset)
        is_whole = values[0] == values[-1] and values == record.unpack_from(self._memory, offset)
        return values if is_whole else (0,) * len(values)
