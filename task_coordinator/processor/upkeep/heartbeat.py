"""Renews the processor's lease, and tells its workers how long they may rely on it."""

from __future__ import annotations

import time
from collections.abc import Callable
from math import inf

from django.db import connections

from task_coordinator.config.conf import conf
from task_coordinator.processor.runtime.loop import Chore
from task_coordinator.processor.runtime.shared_state import GRACE, SharedState
from task_coordinator.store.cluster import leases


class Heartbeat(Chore):
    name = "renewal of the lease"
    wait_after_refusal = 0.1

    def __init__(
        self,
        using: str,
        profile: leases.Profile,
        faults: Callable[[], list[str]],
        on_beat: Callable[[bool], None],
    ) -> None:
        self._faults = faults
        self._saved_faults: list[str] = []
        self._using, self._profile, self._on_beat = using, profile, on_beat
        self._lease = conf().lease.total_seconds()
        self._grace = min(GRACE, self._lease / 5)
        self._good_since = self._good_until = self._lapsed_at = 0.0
        self._recover_from = 0.0

    @property
    def may_recover(self) -> bool:
        """What kept us from the database may have kept the others, who get a lease to come back."""
        return self._recover_from <= time.monotonic() < self._good_until

    def publish(self, shared: SharedState) -> None:
        # In this order, a reader never takes a claim from before a lapse for a good one.
        shared.lease_grace, shared.lapsed_at = self._grace, self._lapsed_at
        shared.good_since = self._good_since
        shared.good_until = self._good_until

    def on_error(self) -> None:
        if self._good_until:
            self._recover_from = inf

    def step(self) -> float:
        # Counted from the sending, as the database may have started the lease at any time since.
        sent = time.monotonic()
        if self._good_until < inf and leases.renew(self._using, self._profile):
            self._saved_faults = []
        now = time.monotonic()
        has_lapsed = now >= self._good_until
        if self._recover_from == inf or (has_lapsed and self._good_until):
            self._recover_from = now + self._lease
        if has_lapsed:
            self._lapsed_at, self._good_since = self._good_until, now
        if connections[self._using].vendor == "sqlite":
            self._good_until = inf  # There a lease lasts as long as its process.
        else:
            # Jobs are interrupted at this time, and are dead shortly before the lease ends.
            self._good_until = sent + self._lease * 0.95 - self._grace
        self._on_beat(has_lapsed)
        if (faults := self._faults()) != self._saved_faults:
            leases.save_faults(self._using, self._profile.id, faults)
            self._saved_faults = faults
        return self._lease / 6 - (now - sent)
