"""Claims and records for all of a worker's slots, in rounds that many jobs share.

A round is one statement: it records the successes since the last one, and claims the next jobs.

A job is claimed only for a free slot, unless a crash could retry it. A slot is free from the round
that records its last job. So a crash leaves at most one `retries: 0` job in doubt for each slot.

After a large prefetch, the next round is sent before the slots get that batch, so that the database
works while they do. Once they had it, they would keep the GIL from the dispatcher. This makes one
worker drain 25% faster.

The reply to a round can be lost, and its claims can commit at any later time, even after a
reconnection. So after an error, the dispatcher keeps looking for claims that it never heard of, and
hands them back.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf

import psutil
from django.db import Error

from task_coordinator.config.conf import conf
from task_coordinator.config.registry import Handler
from task_coordinator.db import errors
from task_coordinator.processor.runtime.chore import Chore, retry_locked
from task_coordinator.processor.runtime.loop import report_refusal
from task_coordinator.processor.runtime.signal_thread import SignalThread
from task_coordinator.processor.worker import claim_policy
from task_coordinator.processor.worker.held_claims import HeldClaims, Mode
from task_coordinator.processor.worker.ready_methods import ReadyMethods
from task_coordinator.processor.worker.slots import Slots
from task_coordinator.store import wakeups
from task_coordinator.store.attempts import claiming, recording, running, successes
from task_coordinator.store.attempts.claiming import Claimant, Request, Round
from task_coordinator.store.attempts.claims import Claim
from task_coordinator.store.waiting import promoter

#: A claimed job that has not started after this many seconds is handed back.
HAND_BACK_AFTER = 0.15
#: While jobs queue or run, the longest that an outcome or a report of progress waits.
_FLUSH_EVERY = 0.05
#: The round after a prefetch of this size is sent early.
_LARGE_BATCH = 100
#: While there are other jobs to claim, how often to pass on turns and check dependencies.
_PROMOTE_EVERY = 0.02
#: With this many signals undelivered, it claims no more until the receivers catch up.
_MOST_SIGNALS = 2000
_REST_AFTER_REFUSAL = 1.0


@dataclass(frozen=True)
class WorkerLimits:
    """When a worker drains, for another to take its place."""

    jobs: int | None = None
    memory: int | None = None


class Dispatcher(Chore):
    name = "claims and outcomes of a worker"
    wait_after_refusal = 0.25

    def __init__(
        self,
        using: str,
        handlers: Mapping[str, Handler],
        claimant: Claimant,
        slots: Slots,
        signal_thread: SignalThread,
        limits: WorkerLimits,
    ) -> None:
        self._using, self._handlers, self._claimant = using, handlers, claimant
        self._slots, self._shared, self._signal_thread = slots, slots.shared, signal_thread
        self._most_memory = limits.memory
        self._methods = ReadyMethods(using, handlers, slots.shared.slots)
        self._held = HeldClaims(using, slots, limits.jobs)
        self._promoter = promoter.Promoter(using)
        #: A large prefetch waits here for one step.
        self._withheld: Sequence[Claim] = ()
        #: By method, a sentence that says why the database refused its last claim.
        self._refused_claims: dict[str, str] = {}
        self._next_search = self._promote_by = inf
        self._next_progress = 0.0
        self._wakeups: deque[set[str]] = deque()
        #: Set when it has drained, and holds nothing.
        self.has_drained = threading.Event()

    @property
    def fault(self) -> str:
        claims = [text for m, text in [*self._refused_claims.items()] if self._methods.has_jobs(m)]
        return " ".join([self._held.recorder.fault, *claims]).strip()

    def on_wakeup(self, topics: set[str]) -> bool:
        self._wakeups.append(topics)  # Queue them, as a slot's thread may be taking a step.
        return True

    def on_error(self) -> None:
        self._held.mode, self._next_search = Mode.SEPARATELY, 0

    def step(self) -> float:
        now, held = time.monotonic(), self._held
        while self._wakeups:
            self._methods.on_wakeup(self._wakeups.popleft())
        self._collect(now)
        if self._claimant.context.progress and (held.ended or now >= self._next_progress):
            self._next_progress = now + _FLUSH_EVERY
            held.recorder.save_progress(self._claimant.context)
        if held.mode is Mode.SEPARATELY:
            held.record_separately()
        if held.recorder.refused:
            held.retry_refused()
            for method in held.methods_to_rest():
                self._methods.rest(method, _REST_AFTER_REFUSAL)
        if now >= self._next_search:
            self._hand_back_unheard_claims(now)
        has_claimed = self._take_round(now)
        self._promote(now, has_claimed)
        if held.topics:
            wakeups.send(self._using, *held.topics)
            held.topics.clear()
        self._report_state()
        return self._next_wait()

    def _collect(self, now: float) -> None:
        """Takes over the claims that have ended, and those that have queued for too long."""
        if claims := self._slots.take_finished():
            started = [claim for claim in claims if claim.cell is not None]
            self._methods.note_ended(started)
            self._held.end(claims, len(started))
            if self._most_memory and psutil.Process().memory_info().rss > self._most_memory:
                self._shared.drain()
        if late := self._slots.take_back(
            inf if self._shared.is_draining else now - HAND_BACK_AFTER
        ):
            self._methods.note_handed_back(late)
            self._held.end(late, 0)

    def _take_round(self, now: float) -> bool:
        """Tells whether it claimed any job."""
        succeeded = self._held.for_round
        room = self._capacity(len(succeeded), now)
        holds_nothing_else = len(self._withheld) == len(self._held) - len(succeeded)
        is_early = bool(self._withheld) and holds_nothing_else and room.most > 0
        request = self._methods.next_request(room) if room.free or is_early else None
        if self._withheld:
            self._slots.give(self._withheld)
            self._withheld = ()
        if not request and not succeeded:
            return False
        try:
            done = self._send(request, succeeded)
        except Error as error:
            if request:
                self._methods.note_failed_round(request)
            if errors.kind(error) is not errors.ErrorKind.REFUSAL:
                raise
            self._after_refusal(request, error)
            return False
        self._held.add(done.claims)
        self._held.note_round(*done.recorded)
        if request and done.claims:
            self._start(request, done.claims, sent=now)
        return bool(done.claims)

    def _send(self, request: Request | None, succeeded: list[Claim]) -> Round:
        if request is None:
            return Round(recorded=successes.record(self._using, succeeded))
        self._shared.is_busy = True
        done = claiming.claim(self._using, self._claimant, request, succeeded)
        self._methods.note_round(request, done)
        self._refused_claims.pop(request.handler.method, None)
        return done

    def _start(self, request: Request, claims: Sequence[Claim], sent: float) -> None:
        if not self._shared.may_start(sent, time.monotonic()):
            # Hand them back: the lease may have lapsed while the reply was on its way.
            self._slots.finished.extend(claims)
            return
        self._held.topics.discard(request.handler.method)  # It took the free place itself.
        if len(claims) >= _LARGE_BATCH and len(claims) > request.free:
            self._withheld = claims
        else:
            self._slots.give(claims)

    def _after_refusal(self, request: Request | None, error: Error) -> None:
        """Keeps whichever part of a round the database refuses from holding up the rest."""
        if self._held.for_round:  # The claim then goes alone, which shows whether it is that part.
            self._held.record_separately()
        elif request:
            method = request.handler.method
            last = self._refused_claims.get(method)
            self._refused_claims[method] = report_refusal(f"claims of {method}", error, last)
            self._methods.rest(method, _REST_AFTER_REFUSAL)

    def _capacity(self, leaving: int, now: float) -> claim_policy.Capacity:
        if not self._shared.may_start(now, now) or self._signal_thread.backlog > _MOST_SIGNALS:
            return claim_policy.NO_CAPACITY
        return claim_policy.capacity(self._held.load(leaving))

    def _promote(self, now: float, has_claimed: bool) -> None:
        """Moves on what waited for our jobs, which is quicker than waking the supervisor."""
        if self._held.is_awaited:
            self._promote_by = min(self._promote_by, now + _PROMOTE_EVERY)
            if now >= self._promote_by or not has_claimed:
                self._held.is_awaited, self._promote_by = False, inf
                self._promoter.advance(promoter.look(self._using))

    def _hand_back_unheard_claims(self, now: float) -> None:
        processor, worker = self._claimant.processor, self._claimant.worker
        found = running.held_by(
            self._using, self._handlers, processor, [worker], self._held.job_ids
        )
        has_more = found and recording.record(self._using, found, revoke=True).saved
        self._next_search = now + (_FLUSH_EVERY if has_more else conf().lease.total_seconds() / 6)

    def _report_state(self) -> None:
        held, shared = self._held, self._shared
        shared.is_busy = bool(len(held) or self._signal_thread.backlog or held.is_awaited)
        if not len(held) and (shared.is_draining or held.jobs_left <= 0):
            held.recorder.log.flush(at_once=True)
            shared.drain()
            self.has_drained.set()

    def _next_wait(self) -> float:
        if self._withheld:
            return 0
        now, held = time.monotonic(), self._held
        waits = [1, self._next_search - now, self._promote_by - now]
        waits += [held.recorder.log.flush(), held.recorder.seconds_until_retry]
        if held.ended:
            waits.append(retry_locked(max(claim.ended for claim in held.ended)))
        if self._slots.has_queue() or self._slots.finished or self._signal_thread.backlog:
            waits.append(_FLUSH_EVERY)
        if self._claimant.context.progress:
            waits.append(self._next_progress - now)
        if self._capacity(0, now).free:
            waits.append(self._methods.seconds_until_request())
        return min(waits)
