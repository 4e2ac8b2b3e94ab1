"""The outcomes of attempts that did not end by themselves."""

import signal
from datetime import timedelta

from task_coordinator.processor.runtime.stop_policy import StopReason
from task_coordinator.store.attempts.claims import Kind, Outcome
from task_coordinator.store.waiting.cancelling import ON_REQUEST
from task_coordinator.values.durations import format_duration

PROCESSOR_LOST = Outcome(
    Kind.TIMED_OUT, error="Timed out: its processor died, or lost its lease.", abandoned=True
)


def stopped(reason: StopReason, timeout: timedelta | None) -> Outcome:
    if reason is StopReason.CANCEL:
        return Outcome(Kind.CANCELLED, error=ON_REQUEST)
    causes = {
        StopReason.TIMEOUT: f"it ran for longer than {format_duration(timeout or timedelta(0))}",
        StopReason.SHUTDOWN: "its processor was told to stop without waiting for it",
        StopReason.LEASE: "its processor could not renew its lease",
    }
    return Outcome(Kind.TIMED_OUT, error=f"Timed out: {causes[reason]}.")


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with exit code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else "unnamed"
    return f"was killed by signal {-code} ({name})"


def crashed(code: int) -> Outcome:
    return Outcome(Kind.TIMED_OUT, error=f"Timed out: its worker process {describe_exit(code)}.")
