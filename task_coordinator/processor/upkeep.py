"""Everything that a processor does besides running handlers, on four connections."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from django.db import connections

from task_coordinator import definitions
from task_coordinator.conf import conf
from task_coordinator.processor import listener
from task_coordinator.processor.bell import Bell
from task_coordinator.processor.board import Board, Reason
from task_coordinator.processor.courier import Courier
from task_coordinator.processor.heartbeat import Heartbeat
from task_coordinator.processor.loop import Chore, Loop
from task_coordinator.processor.pruner import Pruner
from task_coordinator.processor.recovery import DEATH, Recovery, Remains, Undertaker
from task_coordinator.processor.tallier import Tallier
from task_coordinator.processor.timekeeping import Promoter, Ticker
from task_coordinator.registry import Handler
from task_coordinator.store import leases, promoter, wakeups

logger = logging.getLogger("task_coordinator")


class Post(NamedTuple):
    """How to reach a worker."""

    board: Board
    bell: Bell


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
        self.posts: Mapping[int, Post] = {}
        self._posts_lock = threading.Lock()
        self._courier = Courier()
        self._heartbeat = Heartbeat(using, profile, self._on_beat)
        self._undertaker = Undertaker(using, self.id)
        self.ticker = Ticker(using, self.id, only_once=burst)
        self.recovery = Recovery(using, lambda: self._heartbeat.may_judge)
        self.burst = BurstEnd(self, [*handlers])
        chores: list[Chore] = [self._undertaker, self.recovery, Orders(self), Pruner(using)]
        chores.append(Tallier(using))

        lease, courier = conf().lease.total_seconds(), self._courier
        self._beating = Loop(using, "heartbeat", [self._heartbeat], courier, max(lease / 4, 1))
        self._timekeeper = Loop(
            using, "promoter", [self.ticker, Promoter(using)], courier, max(lease / 2, 3)
        )
        self._caretaker = Loop(
            using,
            "caretaker",
            [*chores, self.burst] if burst else chores,
            courier,
            max(lease / 2, 3),
        )
        self._loops = [self._beating, self._timekeeper, self._caretaker]
        self._listening = None
        if conf().notify:
            alias = conf().listen_database or using
            is_file = connections[alias].vendor == "sqlite"
            ear = (listener.FileWatcher if is_file else listener.Listener)(alias, self.relay)
            self._listening = Loop(alias, "listener", [ear], courier, 2 * listener.PING_AFTER)
            self._loops.append(self._listening)

    @property
    def has_died(self) -> bool:
        return any(loop.has_died for loop in self._loops)

    @property
    def is_healthy(self) -> bool:
        """The listener does not count: polling does its work."""
        loops = (self._beating, self._timekeeper, self._caretaker)
        return all(loop.is_healthy for loop in loops) and not any(
            post.board.is_unwell for post in self.posts.values()
        )

    def start(self) -> None:
        wakeups.subscribers[self.using].append(self.relay)
        self._courier.start()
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
        # The caretaker gives the lease back, so the heartbeat must have ended by then.
        for loop in (self._timekeeper, self._beating, self._caretaker):
            loop.stop()
        self._courier.stop()

    def enlist(self, number: int, post: Post) -> None:
        with self._posts_lock:
            self._heartbeat.publish(post.board)
            self.posts = {**self.posts, number: post}

    def bury(self, remains: Remains) -> None:
        with self._posts_lock:
            self.posts = {n: post for n, post in self.posts.items() if n != remains.worker}
        self._undertaker.receive(remains)
        self._caretaker.bell.ring(DEATH)

    def relay(self, topic: str) -> None:
        if topic in self._handlers or topic == wakeups.EVERYTHING:
            for post in self.posts.values():
                post.bell.ring(topic)
        if topic in (wakeups.PROMOTE, wakeups.TICK, wakeups.EVERYTHING):
            self._timekeeper.bell.ring(topic)
        if topic in (wakeups.CANCEL, wakeups.EVERYTHING):
            self._caretaker.bell.ring(topic)

    def _on_beat(self, had_lapsed: bool) -> None:
        with self._posts_lock:
            for post in self.posts.values():
                self._heartbeat.publish(post.board)
        if had_lapsed:
            self.relay(wakeups.EVERYTHING)
        if self._health_file and self.is_healthy:
            try:
                self._health_file.touch()
            except OSError as error:
                logger.error("Cannot touch the health file: %s", error)


class Orders(Chore):
    """Tells workers to stop the jobs that were cancelled, or whose claims were taken from them."""

    topic = wakeups.CANCEL

    def __init__(self, upkeep: Upkeep) -> None:
        self._upkeep = upkeep

    def step(self) -> float:
        boards = [post.board for post in self._upkeep.posts.values()]
        if running := [(board, stop) for board in boards for stop in board.stops()]:
            rows = leases.standing(self._upkeep.using, [stop.job for _, stop in running])
            for board, stop in running:
                token, is_cancelled = rows.get(stop.job, (stop.token, False))
                if is_cancelled or token != stop.token:
                    board.order_stop(stop, Reason.CANCEL if is_cancelled else Reason.LEASE)
        return conf().poll_interval.total_seconds()


class BurstEnd(Chore):
    """Finds the moment at which nothing that the processor serves is due, or running in it."""

    def __init__(self, upkeep: Upkeep, methods: list[str]) -> None:
        self._upkeep, self._methods = upkeep, methods
        self.has_come = False

    def step(self) -> float:
        upkeep = self._upkeep
        if upkeep.ticker.has_caught_up and upkeep.recovery.has_caught_up and self._is_quiet():
            if promoter.is_drained(upkeep.using, self._methods, upkeep.id):
                self.has_come |= self._is_quiet() and not upkeep.ticker.tick_backlog()
            elif self._is_quiet():
                upkeep.relay(wakeups.EVERYTHING)
        return 0.05

    def _is_quiet(self) -> bool:
        return not any(post.board.busy for post in self._upkeep.posts.values())
