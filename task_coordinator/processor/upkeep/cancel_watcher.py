"""Tells workers to stop the jobs that were cancelled, or whose claims were taken from them."""

from task_coordinator.config.conf import conf
from task_coordinator.processor.runtime.chore import Chore
from task_coordinator.processor.runtime.stop_policy import StopReason
from task_coordinator.processor.upkeep.workers import Workers
from task_coordinator.store import wakeups
from task_coordinator.store.attempts import running


class CancelWatcher(Chore):
    name = "search for cancelled jobs"
    topic = wakeups.CANCEL

    def __init__(self, using: str, workers: Workers) -> None:
        self._using, self._workers = using, workers

    def step(self) -> float:
        runs = [(shared, stop.run) for shared in self._workers.states for stop in shared.stops()]
        rows = running.claim_states(self._using, [run.job for _, run in runs]) if runs else {}
        for shared, run in runs:
            if (row := rows.get(run.job)) and (row.cancel_requested or row.token != run.token):
                shared.order_stop(
                    run, StopReason.CANCEL if row.cancel_requested else StopReason.LEASE
                )
        return conf().poll_interval.total_seconds()
