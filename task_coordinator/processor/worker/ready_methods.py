"""Keeps track of which methods have ready jobs, and where in the index those begin.

A claim resumes where the last one stopped, so that it reads no dead rows. A wake-up has its method
scanned from the start again. So has every method from time to time, since a job can commit behind
a position, and a wake-up can be lost.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter

from task_coordinator.config.conf import conf
from task_coordinator.config.registry import Handler
from task_coordinator.db import errors
from task_coordinator.processor.worker import claim_policy
from task_coordinator.processor.worker.claim_policy import Capacity, MethodState, Supply
from task_coordinator.store import wakeups
from task_coordinator.store.attempts import claiming
from task_coordinator.store.attempts.claiming import START, Head, Request, Round
from task_coordinator.store.attempts.claims import Claim
from task_coordinator.store.jobs import control

#: While there is work, the seconds between scans of every method. Otherwise it is POLL_INTERVAL.
_BUSY_RESCAN = 0.1


class ReadyMethods:
    def __init__(self, using: str, handlers: Mapping[str, Handler], slots: int) -> None:
        self._using, self._slots = using, slots
        self._states = {method: MethodState(handler) for method, handler in handlers.items()}
        #: The same, less the empty ones, so that a round does not look at hundreds of those.
        self._with_jobs: dict[str, MethodState] = {}
        #: The methods that are to be scanned, and the rank to start each from.
        self._to_scan: dict[str, int] = {}
        self._next_rescan = self._no_scan_before = 0.0

    def on_wakeup(self, topics: set[str]) -> None:
        if wakeups.EVERYTHING in topics:
            self._next_rescan = 0
        self._to_scan |= dict.fromkeys(topics & self._states.keys(), START.rank)

    def next_request(self, room: Capacity) -> Request | None:
        now = time.monotonic()
        if now >= self._next_rescan:
            self._to_scan = dict.fromkeys(self._states, START.rank)
            self._scan(now, is_rescan=True)
            self._next_rescan = now + conf().poll_interval.total_seconds()
        elif self._to_scan:
            self._scan(now)
        return claim_policy.choose(self._with_jobs.values(), room, self._slots, now)

    def note_round(self, request: Request, done: Round) -> None:
        method, now = request.handler.method, time.monotonic()
        self._set(claim_policy.after_round(self._states[method], request, done, now))
        if done.claims:
            self._next_rescan = min(self._next_rescan, now + _BUSY_RESCAN)
        if claim_policy.needs_scan(request, done):
            # Scan past the priorities that were just tried: any job that is left there is locked.
            self._to_scan.setdefault(method, request.worst_rank + 1)

    def note_failed_round(self, request: Request) -> None:
        state = self._states[request.handler.method]
        self._set(claim_policy.after_failed_round(state, time.monotonic()))

    def note_ended(self, claims: Sequence[Claim]) -> None:
        for method, group in groupby(claims, attrgetter("handler.method")):
            seconds = [claim.ended - claim.started for claim in group]
            self._set(claim_policy.after_jobs(self._states[method], seconds))

    def note_handed_back(self, claims: Iterable[Claim]) -> None:
        for method in {claim.handler.method for claim in claims}:
            self._set(claim_policy.after_hand_back(self._states[method]))

    def rest(self, method: str, seconds: float) -> None:
        self._set(claim_policy.resting(self._states[method], time.monotonic() + seconds))

    def has_jobs(self, method: str) -> bool:
        return method in self._with_jobs

    def seconds_until_request(self) -> float:
        """Unless a wake-up comes first."""
        now = time.monotonic()
        if self._may_scan(now):
            return 0
        return min([self._next_rescan, *(s.claimable_at for s in self._with_jobs.values())]) - now

    def _set(self, state: MethodState) -> None:
        method = state.handler.method
        self._states[method] = state
        if state.supply is Supply.EMPTY:
            self._with_jobs.pop(method, None)
        else:
            self._with_jobs[method] = state

    def _may_scan(self, now: float) -> bool:
        """With many dead rows a scan is slow, and must leave time for the jobs that are known."""
        if not self._to_scan:
            return False
        has_work = any(state.claimable_at <= now for state in self._with_jobs.values())
        return now >= self._no_scan_before or not has_work

    def _scan(self, now: float, is_rescan: bool = False) -> None:
        if not self._may_scan(now):
            return
        ranks, heads = self._to_scan, {}
        if len(ranks) == 1 and not self._with_jobs and not is_rescan:
            heads = dict.fromkeys(ranks, Head(START))  # It has no rival, so just claim.
        else:
            for rank in set(ranks.values()):
                methods = [method for method in ranks if ranks[method] == rank]
                heads |= claiming.heads(self._using, methods, rank)
        self._to_scan = {}
        self._no_scan_before = now + 10 * (time.monotonic() - now)
        for method in ranks.keys() & (heads.keys() | self._with_jobs.keys()):
            head = heads.get(method)
            self._set(claim_policy.after_scan(self._states[method], head and head.position))
        with errors.refusal_ignored():  # Such a job is never claimed, wherever it stays.
            control.requeue(self._using, [method for method in heads if heads[method].must_wait])
