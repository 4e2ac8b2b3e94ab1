"""Which method a worker claims next, and how many of its jobs. These are pure functions.

The highest priority goes first, and methods of equal priority take turns. A job is claimed only for
a free slot, unless a crash could retry it: quick jobs of such a method are prefetched.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from math import ceil, inf
from typing import NamedTuple

from task_coordinator.config.registry import Handler
from task_coordinator.processor.runtime.shared_state import MOST_PREFETCHED
from task_coordinator.store.attempts.claiming import LAST_RANK, START, Position, Request, Round

#: Seconds of measured work that a slot may have prefetched.
PREFETCH_SECONDS = 0.02


class Supply(Enum):
    """What a worker believes of a method's ready jobs."""

    EMPTY = auto()
    READY = auto()
    #: Its concurrency limit is full, until a job ends.
    FULL = auto()
    #: It is not claimed before `rests_until`, as for its rate limit.
    RESTING = auto()


class MethodState(NamedTuple):
    handler: Handler
    supply: Supply = Supply.EMPTY
    #: None of its ready jobs is thought to come before this.
    position: Position = START
    rests_until: float = 0
    #: When it last had a round.
    served_at: float = 0
    #: The seconds that a job has taken of late. None until one has been measured.
    pace: float | None = None
    #: Grows with each full batch, so that a claim never locks many more jobs than it takes.
    prefetch_limit: int = 16

    @property
    def claimable_at(self) -> float:
        if self.supply is Supply.RESTING:
            return self.rests_until
        return 0 if self.supply is Supply.READY else inf


class Load(NamedTuple):
    slots: int
    #: The claims that it holds, less those that this round records.
    held: int
    #: Those of them that have ended and need no slot, though they are not recorded yet.
    without_slot: int
    #: How many more jobs it may run, under --max-jobs.
    jobs_left: int


class Capacity(NamedTuple):
    free: int
    #: How many jobs may be claimed in all, prefetched ones included.
    most: int


NO_CAPACITY = Capacity(0, 0)


def capacity(load: Load) -> Capacity:
    most = min(load.slots + MOST_PREFETCHED - load.held, load.jobs_left)
    if most <= 0:
        return NO_CAPACITY
    return Capacity(max(load.slots - load.held + load.without_slot, 0), most)


def choose(
    methods: Iterable[MethodState], room: Capacity, slots: int, now: float
) -> Request | None:
    if not (ready := [method for method in methods if method.claimable_at <= now]):
        return None
    chosen, worst_rank, free = ready[0], LAST_RANK, room.free
    if len(ready) > 1:
        chosen, rival, *_ = sorted(ready, key=_order)
        worst_rank = rival.position.rank
        if chosen.pace is None or chosen.pace > PREFETCH_SECONDS / 4:
            # Share the free slots, so that one method's slow jobs do not take them all.
            free = ceil(free / sum(m.position.rank == chosen.position.rank for m in ready))
    if not (most := min(free + _prefetch(chosen, slots), room.most)):
        return None
    return Request(chosen.handler, min(free, most), most, chosen.position, worst_rank)


def after_round(method: MethodState, request: Request, done: Round, now: float) -> MethodState:
    supply, position, rests_until = Supply.READY, done.position or request.position, 0.0
    if done.full and done.full.retry_in is None:
        supply = Supply.FULL
    elif done.full and done.full.retry_in is not None:
        supply, rests_until = Supply.RESTING, now + done.full.retry_in
    elif needs_scan(request, done):
        position = START._replace(rank=request.worst_rank + 1)
    elif not done.position and request.free:
        # With no free slot, an empty round says nothing: the next job may be one that needs a slot.
        supply = Supply.EMPTY
    limit = method.prefetch_limit
    if request.most > request.free:
        limit = 8 * len(done.claims) if len(done.claims) > request.free else 1
    return MethodState(method.handler, supply, position, rests_until, now, method.pace, limit)


def after_failed_round(method: MethodState, now: float) -> MethodState:
    """It counts as served, so that a method whose claims wait for a lock holds up no other."""
    return method._replace(served_at=now)


def needs_scan(request: Request, done: Round) -> bool:
    """Whether the round used up the priorities that it was allowed, and lower ones remain."""
    has_run_out = not (done.full or done.position) and request.free > 0
    return has_run_out and request.worst_rank != LAST_RANK


def after_scan(method: MethodState, first: Position | None) -> MethodState:
    if first is None:
        return method._replace(supply=Supply.EMPTY)
    supply = Supply.RESTING if method.supply is Supply.RESTING else Supply.READY
    return method._replace(supply=supply, position=first)


def after_jobs(method: MethodState, seconds: Sequence[float]) -> MethodState:
    """Some of its jobs have ended, and took these times."""
    pace = max(sum(seconds) / len(seconds), 1e-6)
    if method.pace is not None:
        # A slowdown counts at once, a speed-up by halves.
        pace = max(pace, (pace + method.pace) / 2)
    supply = Supply.READY if method.supply is Supply.FULL else method.supply
    return method._replace(supply=supply, pace=pace)


def after_hand_back(method: MethodState) -> MethodState:
    return method._replace(pace=None, prefetch_limit=1)


def resting(method: MethodState, until: float) -> MethodState:
    return method._replace(supply=Supply.RESTING, rests_until=until)


def serving_order(method: str, position: Position, served_at: float) -> tuple[int, float, str]:
    """A sort key: the highest priority first, then the method that has waited longest."""
    return position.rank, served_at, method


def _order(state: MethodState) -> tuple[int, float, str]:
    return serving_order(state.handler.method, state.position, state.served_at)


def _prefetch(method: MethodState, slots: int) -> int:
    if not method.handler.can_prefetch or method.pace is None or method.pace > PREFETCH_SECONDS:
        return 0
    worth = int(slots * PREFETCH_SECONDS / method.pace)
    return min(worth, method.prefetch_limit, MOST_PREFETCHED // 2)
