"""The backlog, failures and run times of each method."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from task_coordinator.config import registry
from task_coordinator.health.figures import Count
from task_coordinator.health.processors import ProcessorHealth
from task_coordinator.health.throughput import Throughput
from task_coordinator.models import Pause
from task_coordinator.store.stats import scans, tallies
from task_coordinator.values.statuses import FAILURES, Status

#: For each status that is counted, how many jobs are read. The methods share them.
BUDGETS: dict[str, int] = {
    Status.READY: 100_000,
    Status.RUNNING: 20_000,
    Status.SCHEDULED: 20_000,
    Status.BLOCKED: 20_000,
    Status.FAILED: 20_000,
    Status.TIMED_OUT: 20_000,
}
_OVERDUE = 10_000
_RUN_TIMES, _RUN_TIMES_EACH = 4000, 100


@dataclass(frozen=True)
class MethodHealth:
    name: str
    #: By status.
    jobs: dict[str, Count]
    #: Scheduled jobs whose time has come. Any processor would make them ready at once.
    overdue: Count
    oldest_wait: timedelta | None
    succeeded_last_hour: Count
    failed_last_hour: Count
    #: Of its latest successes within a day, shortest first.
    run_times: list[timedelta]
    is_paused: bool
    processors: int

    @property
    def due(self) -> Count:
        return self.jobs[Status.READY] + self.overdue

    @property
    def due_status(self) -> str:
        """Where to look for its due jobs. While no processor runs, they stay scheduled."""
        return Status.READY if self.jobs[Status.READY] else Status.SCHEDULED

    @property
    def failed(self) -> Count:
        return Count.sum(self.jobs[status] for status in FAILURES)

    def run_time(self, quantile: float) -> timedelta | None:
        times = self.run_times
        return times[min(int(quantile * len(times)), len(times) - 1)] if times else None


def methods(
    using: str, now: datetime, processors: list[ProcessorHealth], throughput: Throughput
) -> list[MethodHealth]:
    by_status = {
        s: scans.Scan(using, s, scans.methods(using, s)) for s in (*BUDGETS, Status.SUCCEEDED)
    }
    counts = {status: _count(by_status[status], budget) for status, budget in BUDGETS.items()}
    hour = tallies.window_start(tallies.MINUTE, now)
    failures = [_count(replace(by_status[s], since=hour), BUDGETS[s]) for s in FAILURES]
    run_times = _run_times(replace(by_status[Status.SUCCEEDED], since=now - timedelta(days=1)))
    paused = set(Pause.objects.using(using).values_list("method", flat=True))
    served = [set(processor.lease.methods) for processor in processors if processor.is_live]

    due_since = scans.ready_since(using)
    late = scans.overdue(using, now, _OVERDUE)
    is_capped = sum(count for count, _ in late.values()) >= _OVERDUE
    for name, (_, since) in late.items():
        due_since[name] = min(since, due_since.get(name, since))

    seen = paused.union(registry.entries(), due_since, run_times, *counts.values())
    names = sorted(seen, key=str.lower)
    succeeded = throughput.succeeded_in_last_hour(names)
    return [
        MethodHealth(
            name,
            jobs={status: counts[status].get(name, Count()) for status in BUDGETS},
            overdue=Count(late[name][0], is_capped) if name in late else Count(),
            oldest_wait=max(now - due_since[name], timedelta(0)) if name in due_since else None,
            succeeded_last_hour=succeeded[name] if name in run_times else Count(),
            failed_last_hour=Count.sum(by_method.get(name, Count()) for by_method in failures),
            run_times=run_times.get(name, []),
            is_paused=name in paused,
            processors=sum(name in known for known in served),
        )
        for name in names
    ]


def _count(scan: scans.Scan, budget: int) -> dict[str, Count]:
    """Small backlogs are counted first, and the large ones share the whole budget."""
    counts: dict[str, Count] = {}
    for share in (budget // 10, budget):
        cap = _round_down(max(share // max(len(scan.methods), 1), 10))
        found = replace(scan, each=cap + 1).counts()
        counts |= {name: Count.up_to(cap, number) for name, number in found.items()}
        scan = replace(scan, methods=[name for name in found if found[name] > cap])
    return counts


def _round_down(number: int) -> int:
    return number - number % int(10 ** (len(str(number)) - 1))


def _run_times(scan: scans.Scan) -> dict[str, list[timedelta]]:
    each = min(max(_RUN_TIMES // max(len(scan.methods), 1), 5), _RUN_TIMES_EACH)
    times = defaultdict(list)
    for name, time in replace(scan, each=each).run_times():
        times[name].append(time)
    return {name: sorted(times[name]) for name in times}
