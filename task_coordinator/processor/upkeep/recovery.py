"""Records the jobs of workers and processors that have died."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from task_coordinator.config import registry
from task_coordinator.config.conf import conf
from task_coordinator.execution import outcomes
from task_coordinator.processor.runtime import stop_outcomes
from task_coordinator.processor.runtime.loop import Chore, retry_locked
from task_coordinator.processor.runtime.recorder import Recorder
from task_coordinator.processor.runtime.shared_state import Reason
from task_coordinator.store.attempts.claims import Outcome
from task_coordinator.store.cluster import leases

DEATH = ":death"


@dataclass
class WorkerExit:
    """What the shared of a worker that has ended says about its jobs."""

    worker: int
    #: The outcome of each job that had started, unless `reasons` says why it was stopped.
    outcome: Outcome
    started: set[int]
    reasons: Mapping[int, Reason] = field(default_factory=dict)
    #: What the database was refusing the worker, which may be why a job has no outcome.
    fault: str = ""
    since: float = field(default_factory=time.monotonic)


class WorkerRecovery(Chore):
    """For this processor's own workers, of whose death it is certain."""

    name = "recovery of a worker's jobs"
    topic = DEATH

    def __init__(self, using: str, processor: int) -> None:
        self._using, self._processor = using, processor
        self._exits: dict[int, WorkerExit] = {}
        self._recorder = Recorder(using, revoke=True)

    @property
    def fault(self) -> str:
        return self._recorder.fault

    def receive(self, exit_: WorkerExit) -> None:
        self._exits[exit_.worker] = exit_

    def step(self) -> float:
        self._recorder.retry_refused()
        if not (dead := dict(self._exits)):
            return 1
        refused = [*self._recorder.refused]
        claims = leases.held_by(self._using, registry.known(), self._processor, dead, refused)
        for claim in claims:
            exit_ = dead[claim.job.worker or 0]
            if reason := exit_.reasons.get(claim.id):
                stop = stop_outcomes.stopped(reason, claim.timeout)
                error = f"{stop.error} It did not stop, so its process was killed."
                outcomes.conclude(claim, replace(stop, error=error))
            elif claim.id in exit_.started:
                error = f"{exit_.outcome.error} {exit_.fault}".rstrip()
                outcomes.conclude(claim, replace(exit_.outcome, error=error))
        if claims:
            done = self._recorder.record(claims)
            last_exit = max(exit_.since for exit_ in dead.values())
            return 0 if done.saved or done.refused else retry_locked(last_exit)
        # A dead worker's last claim can commit late, so it is looked for a while longer.
        for worker, exit_ in dead.items():
            exit_.started, exit_.reasons = set(), {}
            if time.monotonic() > exit_.since + 5 * conf().lease.total_seconds():
                del self._exits[worker]
        return 1

    def finish(self) -> None:
        while self.step() == 0:
            pass
        leases.give_back(self._using, self._processor)
        self.step()  # No claim gets through without the lease, so this look is the last needed.


class ProcessorRecovery(Chore):
    """For other processors, whose leases have run out."""

    name = "recovery of another processor's jobs"

    def __init__(self, using: str, may_recover: Callable[[], bool]) -> None:
        self._using, self._may_recover = using, may_recover
        self._next_search = 0.0
        self._recorder = Recorder(using, revoke=True)
        self.has_caught_up = False

    @property
    def fault(self) -> str:
        return self._recorder.fault

    def step(self) -> float:
        lease = conf().lease.total_seconds()
        if not self._may_recover():
            return min(0.05 if not self.has_caught_up else 1, lease / 12)
        self._recorder.retry_refused()
        # A job can also bear the name of a processor whose row is gone.
        if time.monotonic() >= self._next_search or leases.any_expired(self._using):
            claims = leases.orphans(self._using, registry.known(), [*self._recorder.refused])
            for claim in claims:
                outcomes.conclude(claim, stop_outcomes.PROCESSOR_LOST)
            if claims and self._may_recover():
                done = self._recorder.record(claims)
                if done.saved or done.refused:
                    self._next_search = 0  # There may be another batch.
                    return 0
            leases.forget_expired(self._using)
            self._next_search = time.monotonic() + lease
        self.has_caught_up = True
        return min(1, max(lease / 12, 0.1))
