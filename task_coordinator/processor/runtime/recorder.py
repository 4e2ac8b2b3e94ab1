"""Saves outcomes, logs them and sends their signals: for workers, recovery and `run_jobs` alike.

An outcome that the database refuses is kept here, and tried again.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from math import inf

from django.db import Error

from task_coordinator.db import errors
from task_coordinator.models.attempt_context import AttemptContext
from task_coordinator.processor.runtime.logs import OutcomeLog
from task_coordinator.store.attempts import progress, recording, successes
from task_coordinator.store.attempts.claims import Claim
from task_coordinator.store.attempts.recording import Recording

logger = logging.getLogger("task_coordinator")

_RETRY_EVERY = 1.0


class Recorder:
    def __init__(self, using: str, revoke: bool = False) -> None:
        self._using, self._revoke = using, revoke
        self.log = OutcomeLog()
        #: By job id: the claim, and a sentence that says why its outcome is not recorded.
        self.refused: dict[int, tuple[Claim, str]] = {}
        self._retry_at = inf

    @property
    def fault(self) -> str:
        if not (refused := [*self.refused.values()]):
            return ""
        others = f" So are those of {len(refused) - 1:,} more jobs." if len(refused) > 1 else ""
        return refused[0][1] + others

    @property
    def seconds_until_retry(self) -> float:
        return self._retry_at - time.monotonic() if self.refused else inf

    def record(self, claims: Sequence[Claim]) -> Recording:
        """For outcomes of any kind, even one that an earlier call may have saved."""
        done = recording.record(self._using, claims, self._revoke)
        self.log.outcomes(done.saved)
        if not self._revoke:
            self.log.lost(done.lost)
        for claim in (*done.saved, *done.lost) if self.refused else ():
            self.refused.pop(claim.id, None)
        for claim, error in done.refused:
            self._keep(claim, errors.summary(error))
        return done

    def report_successes(self, claims: Sequence[Claim]) -> None:
        """For those that a round, or an atomic handler itself, has saved."""
        self.log.successes(claims)
        successes.announce_all(self._using, claims)

    def retry_refused(self) -> Recording:
        """Does nothing until it is time."""
        if self.seconds_until_retry > 0:
            return Recording()
        began = time.monotonic()
        done = self.record([claim for claim, _ in self.refused.values()])
        # Rest in proportion, so that many refused outcomes take a twentieth of the time at most.
        self._retry_at = began + max(_RETRY_EVERY, 20 * (time.monotonic() - began))
        return done

    def save_progress(self, context: AttemptContext) -> None:
        """To be called before the outcomes are recorded, after which it would be refused."""
        # Pop them one by one, as handlers add reports from other threads.
        if not (reports := {key: context.progress.pop(key) for key in [*context.progress]}):
            return
        try:
            progress.save(self._using, reports)
        except Error as error:
            if errors.kind(error) is errors.ErrorKind.REFUSAL:
                logger.warning("The database refuses a job's progress: %s", errors.summary(error))
                return
            for key, report in reports.items():
                context.progress.setdefault(key, report)
            raise

    def _keep(self, claim: Claim, cause: str) -> None:
        job, outcome = f"{claim.handler.method} #{claim.id}", claim.outcome.kind
        fault = f"The outcome of {job} ({outcome}) is refused by the database: {cause}."
        if claim.id not in self.refused:
            logger.error("%s It is tried again until it is saved.", fault)
        if not self.refused:
            self._retry_at = time.monotonic() + _RETRY_EVERY
        self.refused[claim.id] = claim, fault
