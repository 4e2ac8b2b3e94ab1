"""A worker's claims, from their arrival until their outcomes are recorded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto

from task_coordinator.processor.runtime.recorder import Recorder
from task_coordinator.processor.worker.claim_policy import Load
from task_coordinator.processor.worker.slots import Slots
from task_coordinator.store.attempts.claims import Claim, Kind, topics_freed_by
from task_coordinator.store.attempts.recording import Recording

#: A method with this many refused outcomes is not claimed, as each could be lost with the worker.
_MOST_REFUSED = 100


class Mode(Enum):
    """How the ended claims are recorded next."""

    #: With the next claim, in one statement. That is for successes.
    IN_A_ROUND = auto()
    #: In a transaction that can tell a lost claim from a locked or an already recorded one.
    SEPARATELY = auto()


class HeldClaims:
    def __init__(self, using: str, slots: Slots, most_jobs: int | None) -> None:
        self.recorder, self._slots = Recorder(using), slots
        self.jobs_left = most_jobs or 2**62
        self.mode = Mode.IN_A_ROUND
        #: Those that have an outcome, which is not recorded yet.
        self.ended: list[Claim] = []
        #: What the recorded ones call for: wake-ups, and a step of the promoter.
        self.topics: set[str] = set()
        self.is_awaited = False
        self._all: set[tuple[int, int]] = set()

    def __len__(self) -> int:
        """Those whose outcomes the database refuses do not count."""
        return len(self._all) - len(self.recorder.refused)

    @property
    def job_ids(self) -> list[int]:
        return [pk for pk, _ in self._all]

    @property
    def for_round(self) -> list[Claim]:
        return self.ended if self.mode is Mode.IN_A_ROUND else []

    def load(self, leaving: int = 0) -> Load:
        # An outcome that waits for a locked row keeps its slot, unless a crash could retry it.
        locked = self.ended if self.mode is Mode.SEPARATELY else ()
        without_slot = len(self.recorder.refused) + sum(claim.may_retry for claim in locked)
        return Load(
            self._slots.shared.slots, len(self._all) - leaving, without_slot, self.jobs_left
        )

    def methods_to_rest(self) -> list[str]:
        counts = Counter(claim.handler.method for claim, _ in self.recorder.refused.values())
        return [method for method, count in counts.items() if count >= _MOST_REFUSED]

    def add(self, claims: Sequence[Claim]) -> None:
        self._all.update([(claim.id, claim.token) for claim in claims])
        self.jobs_left -= len(claims)

    def end(self, claims: list[Claim], started: int) -> None:
        self.jobs_left += len(claims) - started
        if committed := [claim for claim in claims if claim.committed]:
            is_awaited = any(claim.committed and claim.committed.any_true for claim in committed)
            self.note_successes(committed, is_awaited)
            claims = [claim for claim in claims if not claim.committed]
        self.ended += claims
        succeeded = Kind.SUCCEEDED
        if not all(claim.outcome.kind is succeeded for claim in claims):
            self.mode = Mode.SEPARATELY

    def record_separately(self) -> None:
        if self.ended:
            done = self.recorder.record(self.ended)
            self.ended = done.locked
            self._note(done)
        self.mode = Mode.SEPARATELY if self.ended else Mode.IN_A_ROUND

    def retry_refused(self) -> None:
        self._note(self.recorder.retry_refused())

    def note_round(self, count: int, is_awaited: bool) -> None:
        """A round has recorded that many of `for_round`."""
        if count != len(self.for_round):
            self.mode = Mode.SEPARATELY
        elif count:
            claims, self.ended = self.ended, []
            self.note_successes(claims, is_awaited)

    def note_successes(self, claims: list[Claim], is_awaited: bool) -> None:
        self._release(claims, is_awaited)
        self.recorder.report_successes(claims)

    def _note(self, done: Recording) -> None:
        self._release(done.saved + done.lost, done.is_awaited)

    def _release(self, claims: list[Claim], is_awaited: bool) -> None:
        self._slots.forget(claims)
        self._all.difference_update([(claim.id, claim.token) for claim in claims])
        self.is_awaited |= is_awaited
        self.topics |= topics_freed_by(claims)
