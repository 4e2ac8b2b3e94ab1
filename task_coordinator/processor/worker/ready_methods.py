"""Decides which method a worker claims next, how many of its jobs, and from where in the index."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, groupby
from math import ceil, inf
from operator import attrgetter

from task_coordinator.config.conf import conf
from task_coordinator.config.registry import Handler
from task_coordinator.processor.runtime.shared_state import MOST_PREFETCHED
from task_coordinator.store import wakeups
from task_coordinator.store.attempts import claiming
from task_coordinator.store.attempts.claiming import Position, Request, Round
from task_coordinator.store.attempts.claims import Claim
from task_coordinator.store.jobs import control

#: Seconds of measured work that a slot may have claimed ahead.
PREFETCH_SECONDS = 0.02
#: While there is work, how often to start over, for jobs that committed behind our position.
RESCAN = 0.1


@dataclass(slots=True)
class MethodState:
    handler: Handler
    last_turn: int = 0
    #: The seconds that a job has taken of late.
    pace: float = inf
    #: Grows with each full batch, so that a claim never locks many more jobs than it takes.
    reach: int = 16
    rests_until: float = 0


class ReadyMethods:
    def __init__(self, using: str, handlers: Mapping[str, Handler], slots: int) -> None:
        self._using, self._slots = using, slots
        self._methods = {method: MethodState(handler) for method, handler in handlers.items()}
        #: The methods that are thought to have ready jobs. None of them ranks before its position.
        self._positions: dict[str, Position] = {}
        #: The methods whose positions are to be looked up, and the rank to start each from.
        self._stale: dict[str, int] = {}
        self._turns = count(1)
        self._next_rescan = self._no_survey_before = 0.0

    def hear(self, topics: set[str]) -> None:
        if wakeups.EVERYTHING in topics:
            self._next_rescan = 0
        self._stale |= dict.fromkeys(topics & self._methods.keys(), claiming.START.rank)

    def choose(self, free: int, room: int) -> Request | None:
        """The next claim for `free` slots, of at most `room` jobs."""
        now = time.monotonic()
        self._survey(now)
        methods, positions = self._methods, self._positions
        waiting = [m for m in positions if methods[m].rests_until <= now]
        if not waiting:
            return None
        method, worst_rank, peers = waiting[0], claiming.LAST_RANK, 1
        if len(waiting) > 1:
            order = sorted([(positions[m].rank, methods[m].last_turn, m) for m in waiting])
            method, worst_rank = order[0][2], order[1][0]
            peers = sum(rank == order[0][0] for rank, _, _ in order)
        state = methods[method]
        if state.pace > PREFETCH_SECONDS / 4:
            free = ceil(free / peers)  # Slow jobs of one method must not take every free slot.
        ahead = 0
        if state.handler.can_prefetch and state.pace <= PREFETCH_SECONDS:
            ahead = min(
                int(self._slots * PREFETCH_SECONDS / state.pace), state.reach, MOST_PREFETCHED // 2
            )
        if not (most := min(free + ahead, room)):
            return None
        state.last_turn = next(self._turns)
        return Request(state.handler, min(free, most), most, positions[method], worst_rank)

    def update(self, request: Request, done: Round) -> None:
        method = request.handler.method
        state = self._methods[method]
        if done.claims:
            self._next_rescan = min(self._next_rescan, time.monotonic() + RESCAN)
        if request.most > request.free:
            state.reach = 8 * len(done.claims) if len(done.claims) > request.free else 1
        if done.retry_in is not None:
            state.rests_until = time.monotonic() + done.retry_in
            self._positions[method] = done.position or request.position
        elif done.position:
            self._positions[method] = done.position
        elif not request.free:
            pass  # Its next job may only be one that needs a free slot.
        elif request.worst_rank != claiming.LAST_RANK:
            # It may have jobs of lower priority, which must still go before yet lower ones.
            self._positions[method] = claiming.START._replace(rank=request.worst_rank + 1)
            # Look past the ranks that were just tried: a job that is left there is locked.
            self._stale.setdefault(method, request.worst_rank + 1)
        else:
            del self._positions[method]

    def repeat(self, request: Request) -> None:
        """Gives the method the next turn among those of its priority."""
        self._methods[request.handler.method].last_turn = -1

    def rest(self, request: Request, seconds: float) -> None:
        self._methods[request.handler.method].rests_until = time.monotonic() + seconds

    def measure(self, claims: Sequence[Claim]) -> None:
        """Learns from finished jobs."""
        for method, group in groupby(claims, attrgetter("handler.method")):
            state = self._methods[method]
            spent = [claim.ended - claim.started for claim in group]
            pace = max(sum(spent) / len(spent), 1e-6)
            # A slowdown counts at once, and is forgotten by halves.
            state.pace = pace if state.pace == inf else max(pace, (pace + state.pace) / 2)
            if state.rests_until == inf:
                state.rests_until = 0

    def slow_down(self, handed_back: Iterable[Claim]) -> None:
        for method in {claim.handler.method for claim in handed_back}:
            self._methods[method].pace, self._methods[method].reach = inf, 1

    def wait(self) -> float:
        """The seconds until `choose` may find something, without a wake-up."""
        times = [self._methods[method].rests_until for method in self._positions]
        return min([self._next_rescan, *times, 0 if self._may_survey() else inf]) - time.monotonic()

    def _may_survey(self) -> bool:
        """With many dead rows a survey is slow, and must leave time for the known jobs."""
        now = time.monotonic()
        return bool(self._stale) and (now >= self._no_survey_before or not self._has_work(now))

    def _has_work(self, now: float) -> bool:
        return any(self._methods[method].rests_until <= now for method in self._positions)

    def _survey(self, now: float) -> None:
        is_rescan = now >= self._next_rescan
        if is_rescan:
            self._stale = dict.fromkeys(self._methods, claiming.START.rank)
        heads: dict[str, claiming.Head] = {}
        if self._may_survey():
            stale = self._stale
            if len(stale) == 1 and not is_rescan and not self._positions:
                # With no rival, just claim.
                heads = dict.fromkeys(stale, claiming.Head(claiming.START, False))
            else:
                for rank in set(stale.values()):
                    methods = [method for method in stale if stale[method] == rank]
                    heads |= claiming.heads(self._using, methods, rank)
            self._stale = {}
            self._no_survey_before = now + 10 * (time.monotonic() - now)
            for method in stale:
                self._positions.pop(method, None)
                if self._methods[method].rests_until == inf:
                    self._methods[method].rests_until = 0
            self._positions |= {method: head.position for method, head in heads.items()}
        if is_rescan:
            self._next_rescan = now + conf().poll_interval.total_seconds()
        control.requeue(self._using, [method for method, head in heads.items() if head.must_wait])
