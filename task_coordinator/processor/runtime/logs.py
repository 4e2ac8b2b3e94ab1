"""A line for each attempt. Params never appear in one."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from math import inf

from task_coordinator.store.attempts.claims import Claim, Kind
from task_coordinator.values.durations import format_duration
from task_coordinator.values.masking import masked_text
from task_coordinator.values.payloads import storable
from task_coordinator.values.statuses import FAILURES, Status

logger = logging.getLogger("task_coordinator")

#: Further successes within a second are summed up, unless the logger is set to DEBUG.
LINES_A_SECOND = 20


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """An exception's message can be of any length, and hold what no stream can encode."""
        return storable(super().format(record))


def configure(verbosity: int) -> None:
    """Makes the logger print, unless the site's LOGGING already gives it somewhere to go."""
    is_unconfigured = not logger.hasHandlers()
    if is_unconfigured:
        handler = logging.StreamHandler(sys.stdout)
        layout = "%(asctime)s %(levelname)-7s [%(process)d] %(message)s"
        handler.setFormatter(_Formatter(layout))
        logger.addHandler(handler)
    if verbosity != 1 or (is_unconfigured and not logger.level):
        logger.setLevel((logging.WARNING, logging.INFO, logging.DEBUG)[min(verbosity, 2)])


class OutcomeLog:
    def __init__(self) -> None:
        self._second_ends = 0.0
        self._lines = 0
        self._unreported: Counter[str] = Counter()

    def successes(self, claims: Sequence[Claim]) -> None:
        if not claims or not logger.isEnabledFor(logging.INFO):
            return
        self.flush()
        room = len(claims) if logger.isEnabledFor(logging.DEBUG) else LINES_A_SECOND - self._lines
        for claim in claims[:room]:
            _log(logging.INFO, claim, "succeeded in %s", _took(claim))
        self._lines = min(self._lines + len(claims), LINES_A_SECOND)
        if len(claims) > room:
            self._unreported.update([claim.handler.method for claim in claims[room:]])

    def outcomes(self, claims: Sequence[Claim]) -> None:
        self.successes([claim for claim in claims if claim.outcome.kind == Kind.SUCCEEDED])
        for claim in claims:
            outcome, status = claim.outcome, claim.job.status
            delay = format_duration(
                timedelta(seconds=round((outcome.delay or timedelta(0)).total_seconds(), 1))
            )
            if outcome.kind in FAILURES and status != Status.CANCELLED:
                is_final = outcome.delay is None
                _log(
                    logging.ERROR if is_final else logging.WARNING,
                    claim,
                    "%s on attempt %d%s: %s",
                    outcome.kind.replace("-", " "),
                    claim.attempt,
                    "" if is_final else f", and is due again in {delay}",
                    _summary(claim),
                )
            elif status == Status.CANCELLED:
                _log(logging.INFO, claim, "was cancelled")
            elif outcome.kind == Kind.SNOOZED:
                _log(logging.INFO, claim, "snoozes for %s", delay)

    def lost(self, claims: Sequence[Claim]) -> None:
        for claim in claims:
            if claim.outcome.kind != Kind.UNSTARTED:
                text = "lost its claim, so its outcome (%s) was not recorded"
                _log(logging.WARNING, claim, text, claim.outcome.kind)

    def flush(self, at_once: bool = False) -> float:
        """Sums up a second that has ended, and returns how soon to call again."""
        now = time.monotonic()
        if at_once or now >= self._second_ends:
            if self._unreported:
                counts = ", ".join(f"{n:,} {name}" for name, n in self._unreported.most_common(10))
                logger.info("%s more jobs succeeded (%s)", f"{self._unreported.total():,}", counts)
                self._unreported.clear()
            self._second_ends, self._lines = now + 1, 0
        return self._second_ends - now if self._unreported else inf


def _log(level: int, claim: Claim, message: str, *args: object) -> None:
    method = claim.handler.method
    fields = {"job_id": claim.id, "method": method, "attempt": claim.attempt}
    exception = claim.outcome.exception if level >= logging.WARNING else None
    logger.log(
        level, f"%s #%d {message}", method, claim.id, *args, extra=fields, exc_info=exception
    )


def _took(claim: Claim) -> str:
    seconds = claim.ended - claim.started
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _summary(claim: Claim) -> str:
    outcome = claim.outcome
    if outcome.kind == Kind.FAILED and outcome.exception is not None:
        return type(outcome.exception).__name__
    return masked_text(outcome.error.partition("\n")[0]).removeprefix("Timed out: ")[:200]
