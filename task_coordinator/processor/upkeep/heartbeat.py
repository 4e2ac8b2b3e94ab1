"""Renews the processor's lease, and tells its workers how long they may rely on it.

The lease is counted from when its renewal was sent, as the database may have started it at any time
since. Jobs that another processor could replace are interrupted `grace` seconds before 95% of it
has passed, and killed at 95%. So they are dead before anyone may recover them.

After our own outage, we wait one lease before recovering others' jobs. They may have had the same
outage, and get the time to come back.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from task_coordinator.config.conf import conf
from task_coordinator.db import database
from task_coordinator.processor.runtime.chore import Chore
from task_coordinator.processor.runtime.stop_policy import GRACE, LeaseTimes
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
        """`on_beat` is told whether the lease had lapsed."""
        self._using, self._profile, self._faults, self._on_beat = using, profile, faults, on_beat
        self._lease = conf().lease.total_seconds()
        self.times = LeaseTimes(grace=min(GRACE, self._lease / 5))
        self._has_begun = self._had_outage = False
        self._recover_from = 0.0
        self._saved_faults: list[str] = []

    @property
    def may_recover(self) -> bool:
        """Whether this processor may recover the jobs of others."""
        now = time.monotonic()
        return not self._had_outage and self._recover_from <= now < self.times.good_until

    def on_error(self) -> None:
        self._had_outage = self._has_begun

    def step(self) -> float:
        sent, times = time.monotonic(), self.times
        good_until = times.good_until
        if good_until - sent < self._lease:  # On SQLite, only the first step has to renew.
            duration = database(self._using).lease_duration(conf().lease)
            if leases.renew(self._using, self._profile, duration):
                self._saved_faults = []
            good_until = sent + duration.total_seconds() * 0.95 - times.grace
        now = time.monotonic()
        if has_lapsed := now >= times.good_until:
            times = times._replace(good_since=now, lapsed_at=times.good_until)
        if self._had_outage or (has_lapsed and self._has_begun):
            self._recover_from = now + self._lease
        self.times = times._replace(good_until=good_until)
        self._has_begun, self._had_outage = True, False
        self._on_beat(has_lapsed)
        if (faults := self._faults()) != self._saved_faults:
            leases.save_faults(self._using, self._profile.id, faults)
            self._saved_faults = faults
        return self._lease / 6 - (now - sent)
