"""The chores that sleep until a time in the database: promoting jobs, and ticking schedules."""

from __future__ import annotations

import time
from datetime import datetime
from math import inf

from task_coordinator.config import definitions
from task_coordinator.config.conf import conf
from task_coordinator.processor.runtime.chore import Chore, retry_locked
from task_coordinator.processor.runtime.loop import report_refusal
from task_coordinator.store import wakeups
from task_coordinator.store.schedules import editing, ticks
from task_coordinator.store.waiting import promoter


class Promotion(Chore):
    name = "promotion of waiting jobs"
    topic = wakeups.PROMOTE

    def __init__(self, using: str) -> None:
        self._using = using
        self._promoter = promoter.Promoter(using)
        self._rests_until = 0.0
        #: When work was last seen to move, or is next expected to.
        self._last_news = 0.0
        self._fault = ""

    @property
    def fault(self) -> str:
        return self._fault

    def on_wakeup(self, topics: set[str]) -> bool:
        if is_heard := super().on_wakeup(topics):
            self._last_news = time.monotonic()
        return is_heard

    def step(self) -> float:
        began = time.monotonic()
        if began < self._rests_until:
            return self._rests_until - began
        work = promoter.look(self._using)
        wait = work.seconds_until_work
        if wait > 0:
            self._last_news = began + min(wait, 1)
            self._fault = ""
        elif self._advance(work):
            self._last_news = began
            return 0
        else:  # All that is due is locked, or refused.
            later = promoter.look(self._using, after=work.now)
            wait = min(later.seconds_until_next_time, retry_locked(self._last_news))
        # Rest for a moment, so that a stream of wake-ups does not keep it looking all the time.
        self._rests_until = began + min(wait, 0.004)
        return min(wait, conf().poll_interval.total_seconds())

    def _advance(self, work: promoter.PendingWork) -> bool:
        has_moved = self._promoter.advance(work)
        refusal = self._promoter.refusal
        self._fault = report_refusal(self.name, refusal, self._fault) if refusal else ""
        return has_moved


class Ticker(Chore):
    name = "ticks of schedules"
    topic = wakeups.TICK

    def __init__(self, using: str, processor: int, only_once: bool) -> None:
        self._using, self._processor, self._only_once = using, processor, only_once
        self._ignored: set[int] = set()
        self._unsaved = [*definitions.declared().values()]
        self._next_review = time.monotonic() + conf().lease.total_seconds()
        self._started_at: datetime | None = None
        self.has_caught_up = False

    def stop(self) -> None:
        self._only_once = self.has_caught_up = True
        self._started_at = None

    def tick_backlog(self) -> bool:
        """For a burst: takes ticks from before its start that had to wait for a run, if any."""
        until = self._started_at
        return until is not None and ticks.tick(self._using, until, self._ignored) > 0

    def step(self) -> float:
        if self._only_once and self.has_caught_up:
            return inf
        self._review()
        now, instant, since = ticks.look(self._using, self._ignored)
        self._started_at = self._started_at or now
        wait = (instant - now).total_seconds() if instant else inf
        if wait <= 0:
            if ticks.tick(self._using, now, self._ignored):
                return 0
            # All that are due are locked.
            later = ticks.look(self._using, self._ignored, after=now).at
            wait = retry_locked(time.monotonic() + wait)
            wait = min(wait, (later - now).total_seconds()) if later else wait
        # Look often while a tick waits for a run, or a schedule that is behind would stay behind.
        if since:
            wait = min(wait, max((now - since).total_seconds() / 4, 0.005))
        self.has_caught_up = True
        return min(wait, conf().poll_interval.total_seconds())

    def _review(self) -> None:
        self._unsaved = editing.save(self._using, self._unsaved, self._processor)
        if time.monotonic() >= self._next_review:
            editing.adopt(self._using, self._processor)
            ticks.report_unreadable(self._using)
            self._ignored.clear()  # They may have been mended, or changed to a method we know.
            self._next_review = time.monotonic() + conf().lease.total_seconds()
