"""The processors that have a lease, and how busy they are."""

from __future__ import annotations

from dataclasses import dataclass

from task_coordinator.models import Lease
from task_coordinator.store.cluster import leases
from task_coordinator.store.stats import scans
from task_coordinator.values.statuses import Status


@dataclass(frozen=True)
class ProcessorHealth:
    lease: Lease
    is_live: bool
    running: int

    @property
    def slots_in_use(self) -> int:
        # Jobs that were prefetched are running too, and wait for a slot.
        return min(self.running, self.lease.slots)


def processors(using: str) -> list[ProcessorHealth]:
    live = set(leases.live(using).values_list("id", flat=True))
    scan = scans.Scan(using, Status.RUNNING, scans.methods(using, Status.RUNNING), total=100_000)
    running = scan.counts_by_processor()
    return [
        ProcessorHealth(lease, lease.id in live, running.get(lease.id, 0))
        for lease in Lease.objects.using(using).order_by("host", "pid")
    ]
