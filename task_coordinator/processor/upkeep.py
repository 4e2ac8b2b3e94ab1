"""Everything that a processor does besides running handlers, on four connections."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from django.db import connections

from task_coordinator import definitions, masking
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
        self._heartbeat = Heartbeat(using, profile, self._faults, self._on_beat)
        self._undertaker = Undertaker(using, self.id)
        self.ticker = Ticker(using, self.id, only_once=burst)
        self.recovery = Recovery(using, lambda: self._heartbeat.may_judge)
        self.burst = BurstEnd(self, [*handlers])
        chores = [self._undertaker, Orders(self), self.ticker, Promoter(using), self.recovery]
        chores += [self.burst] if burst else []

        lease, courier = conf().lease.total_seconds(), self._courier
        self._beating = Loop(using, "heartbeat", [self._heartbeat], courier, max(lease / 4, 1))
        patience = max(lease / 2, 3)
        self._timekeeper = Loop(using, "promoter", chores, courier, patience)
        # Housekeeping runs the site's delete receivers, so nothing urgent shares its thread.
        housekeeping = [Pruner(using), Tallier(using)]
        self._caretaker = Loop(using, "caretaker", housekeeping, courier, patience)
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
        """Jobs run without housekeeping, and without the listener, whose work polling does."""
        loops = (self._beating, self._timekeeper)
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
        # The timekeeper gives the lease back, so the heartbeat must have ended by then.
        for loop in (self._beating, self._timekeeper, self._caretaker):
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
        self._timekeeper.bell.ring(DEATH)

    def relay(self, topic: str) -> None:
        if topic in self._handlers or topic == wakeups.EVERYTHING:
            for post in self.posts.values():
                post.bell.ring(topic)
        if topic in (wakeups.PROMOTE, wakeups.TICK, wakeups.CANCEL, wakeups.EVERYTHING):
            self._timekeeper.bell.ring(topic)

    def _faults(self) -> list[str]:
        of_workers = [post.board.fault for post in self.posts.values()]
        of_loops = [fault for loop in self._loops for fault in loop.faults]
        return [masking.masked_text(fault) for fault in (*of_workers, *of_loops) if fault]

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

    name = "search for cancelled jobs"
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
        return not any(post.board.busy for post in self._upkeep.posts.values())
