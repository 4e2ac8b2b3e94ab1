"""Claims and records for all of a worker's slots, in rounds that many jobs share."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

import psutil
from django.db import Error, connections

from task_coordinator.config.conf import conf
from task_coordinator.config.registry import Handler
from task_coordinator.db import errors
from task_coordinator.processor.runtime.loop import Chore, retry_locked
from task_coordinator.processor.runtime.recorder import Recorder
from task_coordinator.processor.runtime.shared_state import MOST_PREFETCHED
from task_coordinator.processor.runtime.signal_thread import SignalThread
from task_coordinator.processor.worker.ready_methods import ReadyMethods
from task_coordinator.processor.worker.slots import Slots
from task_coordinator.store import wakeups
from task_coordinator.store.attempts import claiming, recording, successes
from task_coordinator.store.attempts.claiming import Claimant, Request
from task_coordinator.store.attempts.claims import Claim, Recorded
from task_coordinator.store.attempts.recording import Recording
from task_coordinator.store.cluster import leases
from task_coordinator.store.waiting import promoter

logger = logging.getLogger("task_coordinator")

#: A claimed job that has not started after this many seconds is handed back.
HAND_BACK_AFTER = 0.15
#: While jobs queue or run, the longest that an outcome or a report of progress waits.
FLUSH_EVERY = 0.05
#: The round after a batch of this size is sent early, for the database to work while slots do.
LARGE_BATCH = 100
#: While there are other jobs to claim, how often to pass on turns and check dependencies.
PROMOTE_EVERY = 0.02


@dataclass(frozen=True)
class WorkerLimits:
    """When a worker retires, for another to take its place."""

    jobs: int | None = None
    memory: int | None = None


class Dispatcher(Chore):
    """The invariant: a job is claimed only for a free slot, unless a crash could retry it.

    A slot is free from the round that records its last job, so a crash leaves one in doubt.
    """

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
        self._limits, self._jobs_left = limits, limits.jobs or 2**62
        self._methods = ReadyMethods(using, handlers, slots.shared.slots)
        self._recorder = Recorder(using)
        self._log = self._recorder.log
        self._promoter = promoter.Promoter(using)
        #: By method, a sentence that says why the database refused its last claim.
        self._refused_claims: dict[str, str] = {}
        #: Every claim from its arrival until it is recorded, by its job's id and its token.
        self._held: set[tuple[int, int]] = set()
        self._unrecorded: list[Claim] = []
        #: A large batch waits here for one step. Once slots had it, they would keep the GIL.
        self._parked: list[Claim] = []
        #: After an error, outcomes go the way that can tell whether they were saved already.
        self._is_careful = False
        self._next_sweep = self._promote_by = inf
        self._next_progress = 0.0
        self._to_wake: set[str] = set()
        self._heard: deque[set[str]] = deque()
        #: Set when it has drained, and holds nothing.
        self.done = threading.Event()

    @property
    def fault(self) -> str:
        return " ".join([self._recorder.fault, *self._refused_claims.values()]).strip()

    def hear(self, topics: set[str]) -> bool:
        self._heard.append(topics)  # A slot's thread may be in the middle of a step.
        return True

    def on_error(self) -> None:
        self._is_careful, self._next_sweep = True, 0

    def step(self) -> float:
        now = time.monotonic()
        while self._heard:
            self._methods.hear(self._heard.popleft())
        self._collect(now)
        if self._claimant.context.progress and (self._unrecorded or now >= self._next_progress):
            self._save_progress(now)
        if self._is_careful or not all(map(successes.can_share_a_round, self._unrecorded)):
            self._record_carefully()
        if self._recorder.refused:
            self._settle_recording(self._recorder.retry_refused())
        if now >= self._next_sweep:
            self._hand_back_unheard_claims(now)
        has_claimed = self._take_round(now)
        if now >= self._promote_by or (self._promote_by < inf and not has_claimed):
            self._promote_by = inf
            self._promoter.advance(promoter.look(self._using))
        if self._to_wake:
            wakeups.send(connections[self._using], *self._to_wake)
            self._to_wake.clear()
        return self._next_wait()

    def _collect(self, now: float) -> None:
        finished = self._slots.finished
        if claims := [finished.popleft() for _ in range(len(finished))]:
            started = [claim for claim in claims if claim.cell >= 0]
            self._methods.measure(started)
            self._jobs_left += len(claims) - len(started)
            if committed := [claim for claim in claims if claim.saved]:
                is_awaited = any(claim.saved and claim.saved.is_awaited for claim in committed)
                self._settle_successes(committed, Recorded(len(committed), is_awaited))
                claims = [claim for claim in claims if not claim.saved]
            self._unrecorded += claims
            limit = self._limits.memory
            if limit and psutil.Process().memory_info().rss > limit:
                self._shared.draining = True
        if stale := self._slots.take_back(inf if self._shared.draining else now - HAND_BACK_AFTER):
            self._methods.slow_down(stale)
            self._unrecorded += stale
            self._jobs_left += len(stale)

    def _take_round(self, now: float) -> bool:
        """Records what can share a round, claims for the free slots, and tells if it got any."""
        succeeded = [] if self._is_careful else self._unrecorded
        free, room = self._capacity(len(succeeded), now)
        is_early = 0 < len(self._parked) == len(self._held) - len(succeeded)
        request = self._methods.choose(free, room) if free or (is_early and room) else None
        if self._parked:
            self._slots.give(self._parked)
            self._parked = []
        if not request and not succeeded:
            return False
        try:
            recorded, claims = self._send(request, succeeded)
        except Error as error:
            if errors.kind(error) is not errors.Kind.REFUSAL:
                raise
            self._note_refusal(request, bool(succeeded), error)
            return False
        if claims:
            self._held.update([(claim.id, claim.token) for claim in claims])
            self._jobs_left -= len(claims)
        if recorded.total != len(succeeded):
            self._is_careful = True
        elif succeeded:
            self._unrecorded = []
            self._settle_successes(succeeded, recorded)
        if claims and self._shared.may_start(now, time.monotonic()):
            self._to_wake.discard(claims[0].handler.method)
            if len(claims) >= max(LARGE_BATCH, request.free + 1 if request else 0):
                self._parked = claims
            else:
                self._slots.give(claims)
        else:  # If the lease lapsed while the reply was on its way, they may be another's by now.
            self._slots.finished.extend(claims)
        return bool(claims)

    def _send(
        self, request: Request | None, succeeded: list[Claim]
    ) -> tuple[Recorded, list[Claim]]:
        if request is None:
            return successes.record(connections[self._using], succeeded), []
        self._shared.busy = True
        done = claiming.claim(self._using, self._claimant, request, succeeded)
        self._methods.update(request, done)
        self._refused_claims.pop(request.handler.method, None)
        return done.recorded, done.claims

    def _note_refusal(self, request: Request | None, had_successes: bool, error: Error) -> None:
        """Keeps whichever part of a round the database refuses from holding up the rest."""
        if had_successes:  # Send the two parts separately, to find out which it is.
            if request:
                self._methods.repeat(request)
            self._record_carefully()
        elif request:
            method = request.handler.method
            fault = f"The database refuses the claims of {method}: {errors.summary(error)}."
            if self._refused_claims.get(method) != fault:
                logger.error("%s It keeps trying.", fault)
            self._refused_claims[method] = fault
            self._methods.rest(request, 1)

    def _capacity(self, leaving: int, now: float) -> tuple[int, int]:
        """How many slots are free, and how many jobs may be claimed in all."""
        shared = self._shared
        held = len(self._held) - leaving
        room = min(shared.slots + MOST_PREFETCHED - held, self._jobs_left)
        if (
            room <= 0
            or not shared.may_start(now, now)
            or self._signal_thread.backlog > MOST_PREFETCHED
        ):
            return 0, 0
        # An outcome that waits for a locked row keeps its slot only if a crash could not retry it.
        spare = sum(claim.may_retry for claim in self._unrecorded) if self._is_careful else 0
        return max(shared.slots - held + spare + len(self._recorder.refused), 0), room

    def _record_carefully(self) -> None:
        if self._unrecorded:
            done = self._recorder.record(self._unrecorded)
            self._unrecorded = done.locked
            self._settle_recording(done)
        self._is_careful = bool(self._unrecorded)

    def _settle_recording(self, done: Recording) -> None:
        self._settle(done.saved + done.lost, done.is_awaited)

    def _settle_successes(self, claims: list[Claim], recorded: Recorded) -> None:
        self._log.successes(claims)
        self._settle(claims, recorded.is_awaited)
        successes.announce_all(self._using, claims)

    def _settle(self, claims: list[Claim], is_awaited: bool) -> None:
        self._slots.forget(claims)
        self._held.difference_update([(claim.id, claim.token) for claim in claims])
        if is_awaited:
            self._promote_by = min(self._promote_by, time.monotonic() + PROMOTE_EVERY)
        for claim in claims:
            if claim.frees:
                self._to_wake.update(claim.frees)

    def _save_progress(self, now: float) -> None:
        reports = self._claimant.context.progress
        progress = {key: reports.pop(key) for key in list(reports)}
        self._next_progress = now + FLUSH_EVERY
        try:
            recording.save_progress(self._using, progress)
        except Error as error:
            if errors.kind(error) is errors.Kind.REFUSAL:
                logger.warning("The database refuses progress: %s", errors.summary(error))
                return
            for key, report in progress.items():
                reports.setdefault(key, report)
            raise

    def _hand_back_unheard_claims(self, now: float) -> None:
        """A claim whose reply was lost can commit at any later time, even after we reconnect."""
        claimant, held = self._claimant, [pk for pk, _ in self._held]
        unheard = leases.held_by(
            self._using, self._handlers, claimant.processor, [claimant.worker], held
        )
        has_more = unheard and recording.record(self._using, unheard, revoke=True).saved
        self._next_sweep = now + (FLUSH_EVERY if has_more else conf().lease.total_seconds() / 6)

    def _next_wait(self) -> float:
        now, shared = time.monotonic(), self._shared
        has_backlog = bool(self._signal_thread.backlog)
        has_jobs = len(self._held) > len(self._recorder.refused)
        shared.busy = has_jobs or has_backlog or self._promote_by < inf
        if not has_jobs and (shared.draining or self._jobs_left <= 0):
            self._log.flush(at_once=True)
            shared.draining = shared.done = True
            self.done.set()
        if self._parked:
            return 0
        waits = [self._log.flush(), self._next_sweep - now, self._promote_by - now, 1]
        waits.append(self._recorder.seconds_until_retry)
        if self._unrecorded:
            waits.append(retry_locked(max(claim.ended for claim in self._unrecorded)))
        if self._slots.has_queue() or self._slots.finished or has_backlog:
            waits.append(FLUSH_EVERY)
        if self._claimant.context.progress:
            waits.append(self._next_progress - now)
        if self._capacity(0, now)[0]:
            waits.append(self._methods.wait())
        return min(waits)
