"""Everything that a processor does besides running handlers, on four connections."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from django.db import connections

from task_coordinator.config import definitions
from task_coordinator.config.conf import conf
from task_coordinator.config.registry import Handler
from task_coordinator.processor.runtime.loop import Chore, Loop
from task_coordinator.processor.runtime.shared_state import Reason, SharedState
from task_coordinator.processor.runtime.signal_thread import SignalThread
from task_coordinator.processor.runtime.waker import Waker
from task_coordinator.processor.upkeep import listener
from task_coordinator.processor.upkeep.heartbeat import Heartbeat
from task_coordinator.processor.upkeep.pruner import Pruner
from task_coordinator.processor.upkeep.recovery import (
    DEATH,
    ProcessorRecovery,
    WorkerExit,
    WorkerRecovery,
)
from task_coordinator.processor.upkeep.tallier import Tallier
from task_coordinator.processor.upkeep.timekeeping import Promoter, Ticker
from task_coordinator.store import wakeups
from task_coordinator.store.cluster import leases
from task_coordinator.store.waiting import promoter
from task_coordinator.values import masking

logger = logging.getLogger("task_coordinator")


class WorkerHandle(NamedTuple):
    """How to reach a worker."""

    shared: SharedState
    waker: Waker


class Upkeep:
    def __init__(
        self,
        using: str,
        handlers: Mapping[str, Handler],
        slots: int,
        burst: bool = False,
        health_file: Path | None = None,
    ) -> None:
        self.using, self._handlers, self._health_file = using, handlers, health_file
        profile = leases.Profile([*handlers], [*definitions.declared()], slots)
        self.id = profile.id
        #: By worker number. It is replaced, never changed, as other threads walk through it.
        self.workers: Mapping[int, WorkerHandle] = {}
        self._posts_lock = threading.Lock()
        self._signal_thread = SignalThread()
        self._heartbeat = Heartbeat(using, profile, self._faults, self._on_beat)
        self._worker_recovery = WorkerRecovery(using, self.id)
        self.ticker = Ticker(using, self.id, only_once=burst)
        self.recovery = ProcessorRecovery(using, lambda: self._heartbeat.may_recover)
        self.burst = BurstEnd(self, [*handlers])
        chores = [
            self._worker_recovery,
            CancelWatcher(self),
            self.ticker,
            Promoter(using),
            self.recovery,
        ]
        chores += [self.burst] if burst else []

        lease, signal_thread = conf().lease.total_seconds(), self._signal_thread
        self._heartbeat_loop = Loop(
            using, "heartbeat", [self._heartbeat], signal_thread, max(lease / 4, 1)
        )
        patience = max(lease / 2, 3)
        self._coordination = Loop(using, "coordinator", chores, signal_thread, patience)
        # Housekeeping runs the site's delete receivers, so nothing urgent shares its thread.
        housekeeping = [Pruner(using), Tallier(using)]
        self._housekeeping = Loop(using, "housekeeper", housekeeping, signal_thread, patience)
        self._loops = [self._heartbeat_loop, self._coordination, self._housekeeping]
        self._listening = None
        if conf().notify:
            alias = conf().listen_database or using
            is_file = connections[alias].vendor == "sqlite"
            ear = (listener.FileWatcher if is_file else listener.Listener)(alias, self.relay)
            self._listening = Loop(alias, "listener", [ear], signal_thread, 2 * listener.PING_AFTER)
            self._loops.append(self._listening)

    @property
    def has_died(self) -> bool:
        return any(loop.has_died for loop in self._loops)

    @property
    def is_healthy(self) -> bool:
        """Jobs run without housekeeping, and without the listener, whose work polling does."""
        loops = (self._heartbeat_loop, self._coordination)
        return all(loop.is_healthy for loop in loops) and not any(
            handle.shared.is_unwell for handle in self.workers.values()
        )

    def start(self) -> None:
        wakeups.subscribers[self.using].append(self.relay)
        self._signal_thread.start()
        for loop in self._loops:
            loop.start()

    def watch(self) -> None:
        """To be called a few times a second, from a thread that never waits for the database."""
        now = time.monotonic()
        for loop in self._loops:
            loop.cut_if_stalled(now)

    def wind_down(self) -> None:
        """The processor claims no more, so its schedules are left to those that do."""
        self.ticker.retire()

    def stop(self) -> None:
        """Once every worker has ended."""
        wakeups.subscribers[self.using].remove(self.relay)
        if self._listening:
            self._listening.stop(at_once=True)
        # The coordination gives the lease back, so the heartbeat must have ended by then.
        for loop in (self._heartbeat_loop, self._coordination, self._housekeeping):
            loop.stop()
        self._signal_thread.stop()

    def add_worker(self, number: int, handle: WorkerHandle) -> None:
        with self._posts_lock:
            self._heartbeat.publish(handle.shared)
            self.workers = {**self.workers, number: handle}

    def note_exit(self, exit_: WorkerExit) -> None:
        with self._posts_lock:
            self.workers = {n: handle for n, handle in self.workers.items() if n != exit_.worker}
        self._worker_recovery.receive(exit_)
        self._coordination.waker.wake(DEATH)

    def relay(self, topic: str) -> None:
        if topic in self._handlers or topic == wakeups.EVERYTHING:
            for handle in self.workers.values():
                handle.waker.wake(topic)
        if topic in (wakeups.PROMOTE, wakeups.TICK, wakeups.CANCEL, wakeups.EVERYTHING):
            self._coordination.waker.wake(topic)

    def _faults(self) -> list[str]:
        of_workers = [handle.shared.fault for handle in self.workers.values()]
        of_loops = [fault for loop in self._loops for fault in loop.faults]
        return [masking.masked_text(fault) for fault in (*of_workers, *of_loops) if fault]

    def _on_beat(self, had_lapsed: bool) -> None:
        with self._posts_lock:
            for handle in self.workers.values():
                self._heartbeat.publish(handle.shared)
        if had_lapsed:
            self.relay(wakeups.EVERYTHING)
        if self._health_file and self.is_healthy:
            try:
                self._health_file.touch()
            except OSError as error:
                logger.error("Cannot touch the health file: %s", error)


class CancelWatcher(Chore):
    """Tells workers to stop the jobs that were cancelled, or whose claims were taken from them."""

    name = "search for cancelled jobs"
    topic = wakeups.CANCEL

    def __init__(self, upkeep: Upkeep) -> None:
        self._upkeep = upkeep

    def step(self) -> float:
        shared_states = [handle.shared for handle in self._upkeep.workers.values()]
        if running := [(shared, stop) for shared in shared_states for stop in shared.stops()]:
            rows = leases.standing(self._upkeep.using, [stop.job for _, stop in running])
            for shared, stop in running:
                token, is_cancelled = rows.get(stop.job, (stop.token, False))
                if is_cancelled or token != stop.token:
                    shared.order_stop(stop, Reason.CANCEL if is_cancelled else Reason.LEASE)
        return conf().poll_interval.total_seconds()


class BurstEnd(Chore):
    """Finds the moment at which nothing that the processor serves is due, or running in it.

    Jobs that a caller's transaction holds do not count. Another processor's locks look the same,
    but are brief, so it takes several looks in a row.
    """

    name = "search for due jobs"
    _LOOK_FOR_LOCKS_EVERY, _LOOKS = 0.5, 3

    def __init__(self, upkeep: Upkeep, methods: list[str]) -> None:
        self._upkeep, self._methods = upkeep, methods
        self._promoter = promoter.Promoter(upkeep.using)
        self._next_look, self._held_looks = time.monotonic() + self._LOOK_FOR_LOCKS_EVERY, 0
        self.has_come = False

    def step(self) -> float:
        upkeep = self._upkeep
        if upkeep.ticker.has_caught_up and upkeep.recovery.has_caught_up and self._is_quiet():
            if promoter.is_drained(upkeep.using, self._methods, upkeep.id) or self._is_rest_held():
                self.has_come |= self._is_quiet() and not upkeep.ticker.tick_backlog()
            elif self._is_quiet():
                upkeep.relay(wakeups.EVERYTHING)
        return 0.05

    def _is_rest_held(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        using = self._upkeep.using
        has_moved = self._promoter.advance(promoter.look(using))
        can_go_on = has_moved or promoter.has_unlocked_ready_job(using, self._methods)
        self._held_looks = 0 if can_go_on else self._held_looks + 1
        self._next_look = time.monotonic() + self._LOOK_FOR_LOCKS_EVERY
        return self._held_looks >= self._LOOKS

    def _is_quiet(self) -> bool:
        return not any(handle.shared.busy for handle in self._upkeep.workers.values())
