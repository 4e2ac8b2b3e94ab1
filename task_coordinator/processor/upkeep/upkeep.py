"""Everything that a processor does besides running handlers, in four loops.

heartbeat      renews the lease. It does nothing else, so nothing can make it late.
coordinator    recovers, cancels, ticks and promotes. Each of its steps is short.
housekeeper    prunes and tallies. It runs the site's delete receivers, which may be slow.
listener       receives wake-ups.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from pathlib import Path

from task_coordinator.config import definitions
from task_coordinator.config.conf import conf
from task_coordinator.config.registry import Handler
from task_coordinator.processor.runtime.chore import Chore
from task_coordinator.processor.runtime.loop import Loop
from task_coordinator.processor.runtime.signal_thread import SignalThread
from task_coordinator.processor.upkeep import listener
from task_coordinator.processor.upkeep.burst import BurstEnd
from task_coordinator.processor.upkeep.cancel_watcher import CancelWatcher
from task_coordinator.processor.upkeep.heartbeat import Heartbeat
from task_coordinator.processor.upkeep.pruner import Pruner
from task_coordinator.processor.upkeep.recovery import (
    WORKER_EXIT,
    ProcessorRecovery,
    WorkerExit,
    WorkerRecovery,
)
from task_coordinator.processor.upkeep.tallier import Tallier
from task_coordinator.processor.upkeep.timekeeping import Promotion, Ticker
from task_coordinator.processor.upkeep.workers import Workers
from task_coordinator.store import wakeups
from task_coordinator.store.cluster import leases

logger = logging.getLogger("task_coordinator")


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
        self.workers = Workers()
        self._signal_thread = SignalThread()
        self._heartbeat = Heartbeat(using, profile, self._faults, self._on_beat)
        self._worker_recovery = WorkerRecovery(using, self.id)
        self._ticker = Ticker(using, self.id, only_once=burst)
        recovery = ProcessorRecovery(using, lambda: self._heartbeat.may_recover)
        self.burst = BurstEnd(using, profile, self.workers, self._ticker, recovery)
        coordination = [
            *(self._worker_recovery, CancelWatcher(using, self.workers)),
            *(self._ticker, Promotion(using), recovery),
            *([self.burst] if burst else []),
        ]

        def loop(role: str, chores: list[Chore], timeout: float, alias: str = using) -> Loop:
            return Loop(alias, role, chores, self._signal_thread, timeout)

        lease = conf().lease.total_seconds()
        self._heartbeat_loop = loop("heartbeat", [self._heartbeat], max(lease / 4, 1))
        self._coordinator = loop("coordinator", coordination, max(lease / 2, 3))
        housekeeper = loop("housekeeper", [Pruner(using), Tallier(using)], max(lease / 2, 3))
        # They stop in this order: the coordinator gives the lease back, after the last heartbeat.
        self._loops = [self._heartbeat_loop, self._coordinator, housekeeper]
        self._listener = None
        if conf().notify:
            alias = conf().listen_database or using
            listening = listener.Listener(alias, self._relay)
            self._listener = loop("listener", [listening], listener.STEP_TIMEOUT, alias)
            self._loops.insert(0, self._listener)

    @property
    def has_died(self) -> bool:
        return any(loop.has_died for loop in self._loops)

    def start(self) -> None:
        wakeups.subscribers[self.using].append(self._relay)
        self._signal_thread.start()
        for loop in self._loops:
            loop.start()

    def watch(self) -> None:
        """To be called a few times a second, from a thread that never waits for the database."""
        now = time.monotonic()
        for loop in self._loops:
            loop.cut_if_stalled(now)

    def stop_ticking(self) -> None:
        """The processor claims no more, so its schedules are left to those that do."""
        self._ticker.stop()

    def stop(self) -> None:
        """Once every worker has ended."""
        wakeups.subscribers[self.using].remove(self._relay)
        for loop in self._loops:
            loop.stop(at_once=loop is self._listener)
        self._signal_thread.stop()

    def note_exit(self, ended: WorkerExit) -> None:
        self.workers.remove(ended.worker)
        self._worker_recovery.add(ended)
        self._coordinator.waker.wake(WORKER_EXIT)

    def _relay(self, topic: str) -> None:
        if topic in self._handlers or topic == wakeups.EVERYTHING:
            self.workers.wake(topic)
        if topic in (wakeups.PROMOTE, wakeups.TICK, wakeups.CANCEL, wakeups.EVERYTHING):
            self._coordinator.waker.wake(topic)

    def _faults(self) -> list[str]:
        of_workers = [shared.fault for shared in self.workers.states if shared.fault]
        return [*of_workers, *(fault for loop in self._loops for fault in loop.faults)]

    def _on_beat(self, had_lapsed: bool) -> None:
        self.workers.publish_lease(self._heartbeat.times)
        if had_lapsed:
            self._relay(wakeups.EVERYTHING)
        if self._health_file and self._is_healthy():
            try:
                self._health_file.touch()
            except OSError as error:
                logger.error("Cannot touch the health file: %s", error)

    def _is_healthy(self) -> bool:
        """Jobs run without the housekeeper, and without the listener, whose work polling does."""
        are_loops_well = self._heartbeat_loop.is_healthy and self._coordinator.is_healthy
        return are_loops_well and not any(shared.is_unwell for shared in self.workers.states)
