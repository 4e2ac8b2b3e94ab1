"""Finds the end of a `--burst`: when nothing that the processor serves is due, or running in it.

Jobs that a caller's transaction holds do not count. Another processor's locks look the same, but
are brief, so it takes several looks in a row that find only locked jobs.
"""

import time

from task_coordinator.processor.runtime.chore import Chore
from task_coordinator.processor.upkeep.recovery import ProcessorRecovery
from task_coordinator.processor.upkeep.timekeeping import Ticker
from task_coordinator.processor.upkeep.workers import Workers
from task_coordinator.store import wakeups
from task_coordinator.store.cluster.leases import Profile
from task_coordinator.store.waiting import promoter

_LOOK_FOR_LOCKS_EVERY, _LOOKS = 0.5, 3


class BurstEnd(Chore):
    name = "search for due jobs"

    def __init__(
        self,
        using: str,
        profile: Profile,
        workers: Workers,
        ticker: Ticker,
        recovery: ProcessorRecovery,
    ) -> None:
        self._using, self._profile, self._workers = using, profile, workers
        self._ticker, self._recovery = ticker, recovery
        self._promoter = promoter.Promoter(using)
        self._next_look, self._locked_looks = time.monotonic() + _LOOK_FOR_LOCKS_EVERY, 0
        self.has_come = False

    def step(self) -> float:
        if self._ticker.has_caught_up and self._recovery.has_caught_up and self._are_workers_idle():
            is_drained = promoter.is_drained(self._using, self._profile.methods, self._profile.id)
            if is_drained or self._is_the_rest_locked():
                self.has_come |= self._are_workers_idle() and not self._ticker.tick_backlog()
            elif self._are_workers_idle():
                self._workers.wake(wakeups.EVERYTHING)
                self._promoter.advance(promoter.look(self._using))
        return 0.05

    def _is_the_rest_locked(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        has_moved = self._promoter.advance(promoter.look(self._using))
        can_go_on = has_moved or promoter.has_unlocked_ready_job(self._using, self._profile.methods)
        self._locked_looks = 0 if can_go_on else self._locked_looks + 1
        self._next_look = time.monotonic() + _LOOK_FOR_LOCKS_EVERY
        return self._locked_looks >= _LOOKS

    def _are_workers_idle(self) -> bool:
        return not any(shared.is_busy for shared in self._workers.states)
