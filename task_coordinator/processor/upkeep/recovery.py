"""Records the jobs of workers and processors that have died."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from task_coordinator.config import registry
from task_coordinator.config.conf import conf
from task_coordinator.execution import outcomes
from task_coordinator.processor.runtime import stop_outcomes
from task_coordinator.processor.runtime.chore import Chore, retry_locked
from task_coordinator.processor.runtime.recorder import Recorder
from task_coordinator.processor.runtime.stop_policy import StopReason
from task_coordinator.store.attempts import running
from task_coordinator.store.attempts.claims import Claim, Outcome
from task_coordinator.store.cluster import leases

WORKER_EXIT = ":worker-exit"


@dataclass
class WorkerExit:
    """What the shared state of a worker that has ended says about its jobs."""

    worker: int
    #: The outcome of each job that had started, unless `reasons` says why it was stopped.
    outcome: Outcome
    started: set[int]
    reasons: Mapping[int, StopReason] = field(default_factory=dict)
    #: What the database was refusing the worker, which may be why a job has no outcome.
    fault: str = ""
    at: float = field(default_factory=time.monotonic)

    def conclude(self, claim: Claim) -> None:
        """A claim that had not started is left as it is, and so is handed back."""
        if reason := self.reasons.get(claim.id):
            stop = stop_outcomes.stopped(reason, claim.timeout)
            error = f"{stop.error} It did not stop, so its process was killed."
            outcomes.conclude(claim, replace(stop, error=error))
        elif claim.id in self.started:
            error = f"{self.outcome.error} {self.fault}".rstrip()
            outcomes.conclude(claim, replace(self.outcome, error=error))


class _Recovery(Chore):
    def __init__(self, using: str) -> None:
        self._using = using
        self._recorder = Recorder(using, revoke=True)

    @property
    def fault(self) -> str:
        return self._recorder.fault

    def _record(self, claims: list[Claim]) -> bool:
        """Tells whether that was progress, so that the next batch can follow at once."""
        done = self._recorder.record(claims)
        return bool(done.saved or done.refused)


class WorkerRecovery(_Recovery):
    """For this processor's own workers, of whose death it is certain."""

    name = "recovery of a worker's jobs"
    topic = WORKER_EXIT
    finishes = True

    def __init__(self, using: str, processor: int) -> None:
        super().__init__(using)
        self._processor = processor
        self._exits: dict[int, WorkerExit] = {}

    def add(self, ended: WorkerExit) -> None:
        self._exits[ended.worker] = ended

    def step(self) -> float:
        self._recorder.retry_refused()
        if not (exits := dict(self._exits)):
            return 1
        refused = [*self._recorder.refused]
        if claims := running.held_by(
            self._using, registry.known(), self._processor, exits, refused
        ):
            for claim in claims:
                exits[claim.job.worker or 0].conclude(claim)
            return 0 if self._record(claims) else retry_locked(max(e.at for e in exits.values()))
        # Keep looking for a while, as a dead worker's last claim can commit late.
        for worker, ended in exits.items():
            ended.started, ended.reasons = set(), {}
            if time.monotonic() > ended.at + 5 * conf().lease.total_seconds():
                del self._exits[worker]
        return 1

    def finish(self) -> float:
        while self.step() == 0:
            pass
        leases.give_back(self._using, self._processor)
        return self.step()  # No claim gets through without the lease, so this is the last look.


class ProcessorRecovery(_Recovery):
    """For other processors, whose leases have ended."""

    name = "recovery of another processor's jobs"

    def __init__(self, using: str, may_recover: Callable[[], bool]) -> None:
        super().__init__(using)
        self._may_recover = may_recover
        self._next_search = 0.0
        self.has_caught_up = False

    def step(self) -> float:
        lease = conf().lease.total_seconds()
        if not self._may_recover():
            return min(1 if self.has_caught_up else 0.05, lease / 12)
        self._recorder.retry_refused()
        # Search once a lease in any case, as a job can name a processor whose row is gone.
        if time.monotonic() >= self._next_search or leases.any_ended(self._using):
            claims = running.orphans(self._using, registry.known(), [*self._recorder.refused])
            for claim in claims:
                outcomes.conclude(claim, stop_outcomes.PROCESSOR_LOST)
            if claims and self._may_recover() and self._record(claims):
                self._next_search = 0
                return 0
            leases.forget_ended(self._using)
            self._next_search = time.monotonic() + lease
        self.has_caught_up = True
        return min(1, max(lease / 12, 0.1))
