"""The state machine. Nothing else writes a job's status or its turn.

    first_status ─▶ scheduled ──PROMOTE──▶ ready ──claim──▶ running ──SUCCEED──▶ succeeded
         │            ▲    └──PROMOTE─┐    ▲  ▲               │ └───────END────▶ failed, timed-out
         │         UNBLOCK            ▼    │  └───HAND_BACK───┤                     or cancelled
         └────────▶ blocked ◀─────────┴─TAKE_TURN             └─BACK_OFF, SNOOZE─▶ scheduled

CANCEL ends a waiting job, RESCHEDULE moves it, and RETRY reopens an unsuccessful one. The claim is
a statement of its own, `attempts/claim.sql`.

A blocked job that has a turn is in its serial key's line. One without waits for other jobs.

    none ──PROMOTE──▶ asking ──WAIT_IN_LINE──▶ waiting ──TAKE_TURN──▶ held ──LEAVE_LINE──▶ none
                         ▲───────────ASK──────────┘

A job whose key is free skips ahead: TAKE_TURN also applies to one that is asking, or has no turn.

A transition changes only rows that are in one of its source statuses. One that an attempt makes is
also fenced: the row must still have the token of that attempt's claim.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from task_coordinator.db import database
from task_coordinator.store import wakeups
from task_coordinator.values.statuses import UNSUCCESSFUL, WAITING, Status, Turn, sql_list

#: Whether a serial key or another job may wait for this one.
IS_AWAITED = "(awaited OR turn IS NOT NULL)"


class Moved(NamedTuple):
    """A job after a transition."""

    id: int
    method: str
    status: str
    attempt: int
    #: Whether the promoter now has work because of it.
    concerns_promoter: bool


@dataclass(frozen=True, eq=False)
class Transition:
    sources: Collection[str]
    changes: str
    condition: str = "true"
    #: Whether it wakes those who can act on the job in its new state.
    wakes: bool = True

    def apply(self, using: str, ids: Collection[int], **values: Any) -> list[Moved]:
        """For jobs that the caller has locked. The values are the same for all."""
        rows = database(using).run(self._for_all, ids=[*ids], **values) if ids else []
        return self._wake(using, rows)

    def apply_each(self, using: str, rows: Sequence[dict[str, Any]]) -> list[Moved]:
        """Each row has a job's `id`, and its own values."""
        return self._wake(using, database(using).update_each(self._for_one, rows) if rows else [])

    @cached_property
    def returning_is_awaited(self) -> str:
        """The statement for one job, for a caller that runs it and sends its own wake-ups."""
        return self._update("id = :id", IS_AWAITED)

    @cached_property
    def _for_one(self) -> str:
        return self._update("id = :id")

    @cached_property
    def _for_all(self) -> str:
        return self._update("id = ANY(:ids::bigint[])")

    def _update(self, target: str, returning: str = "") -> str:
        concerns_promoter = f"""CASE WHEN finished_at IS NOT NULL THEN {IS_AWAITED}
            ELSE status IN ('{Status.SCHEDULED}', '{Status.BLOCKED}') END"""
        # For `status || ''`, see the rules in db/__init__.py.
        return f"""UPDATE task_coordinator_job SET {self.changes}
            WHERE {target} AND status || '' IN {sql_list(self.sources)} AND ({self.condition})
            RETURNING {returning or f"id, method, status, attempt, {concerns_promoter}"}"""

    def _wake(self, using: str, rows: list[Any]) -> list[Moved]:
        moved = [*map(Moved._make, rows)]
        if self.wakes:
            topics = {job.method for job in moved if job.status == Status.READY}
            topics |= {wakeups.PROMOTE for job in moved if job.concerns_promoter}
            wakeups.send(using, *topics)
        return moved


def first_status(is_due: bool, has_serial_key: bool, has_needs: bool) -> tuple[str, str | None]:
    """A new job's status and turn."""
    if has_needs:
        return Status.BLOCKED.value, None
    if not is_due:
        return Status.SCHEDULED.value, None
    return (
        (Status.BLOCKED.value, Turn.ASKING.value) if has_serial_key else (Status.READY.value, None)
    )


def waiting_status(has_needs: bool) -> str:
    """The `status` for RESCHEDULE and RETRY. PROMOTE takes a job on from there."""
    return Status.BLOCKED if has_needs else Status.SCHEDULED


# By the promoter

_JOINS_LINE = "serial_key IS NOT NULL AND turn IS NULL"

UNBLOCK = Transition([Status.BLOCKED], f"status = '{Status.SCHEDULED}'", "turn IS NULL")
PROMOTE = Transition(
    [Status.SCHEDULED],
    f"""status = CASE WHEN {_JOINS_LINE} THEN '{Status.BLOCKED}' ELSE '{Status.READY}' END,
    turn = CASE WHEN {_JOINS_LINE} THEN '{Turn.ASKING}' ELSE turn END""",
    "run_at <= statement_timestamp()",
)

# In a serial key's line

TAKE_TURN = Transition(
    [Status.BLOCKED, Status.SCHEDULED], f"status = '{Status.READY}', turn = '{Turn.HELD}'"
)
WAIT_IN_LINE = Transition(WAITING, f"turn = '{Turn.WAITING}'", wakes=False)
ASK = Transition([Status.BLOCKED], f"turn = '{Turn.ASKING}'", "turn IS NOT NULL")
LEAVE_LINE = Transition(Status.values, "turn = NULL", "turn IS NOT NULL", wakes=False)

# By a caller

CANCEL = Transition(
    WAITING,
    f"""status = '{Status.CANCELLED}', finished_at = statement_timestamp(), error = :reason,
    dedupe_key = NULL""",
)
#: The job stays running until its worker has stopped the handler.
REQUEST_CANCEL = Transition([Status.RUNNING], "cancel_requested = true")
RESCHEDULE = Transition(
    WAITING,
    """status = :status::text, run_at = :run_at::timestamptz,
    expires_at = :expires_at::timestamptz""",
)
#: One more attempt. A job that never started keeps all that its handler allows.
RETRY = Transition(
    UNSUCCESSFUL,
    """status = :status, run_at = statement_timestamp(), retries = NULLIF(attempt, 0),
    finished_at = NULL, expires_at = NULL, cancel_requested = false, claim = NULL""",
)


# By an attempt


def _fenced(changes: str) -> Transition:
    """A transition of a running job that applies only while the row has the attempt's token.

    A NULL token matches too, so that a running row which was made by hand can be recovered.
    """
    return Transition([Status.RUNNING], changes, "claim IS NOT DISTINCT FROM :token::bigint")


_RESULT = "result = :result::jsonb, error = COALESCE(:error::text, '')"
# `claim` is the token, or NULL to revoke it. A row that keeps it can be recorded twice safely.
_SETBACK = f"{_RESULT}, started_at = :started_at::timestamptz, claim = :claim::bigint"
_DUE_AGAIN = f"""run_at = :run_at::timestamptz, expires_at = NULL,
    status = CASE WHEN :run_at::timestamptz > statement_timestamp()
        THEN '{Status.SCHEDULED}' ELSE '{Status.READY}' END"""

#: Its times are microseconds from the claim, which set `started_at`.
SUCCEED = _fenced(
    f"""status = '{Status.SUCCEEDED}', {_RESULT},
    started_at = started_at + :start::bigint * interval '1 microsecond',
    finished_at = started_at + :end::bigint * interval '1 microsecond'"""
)
#: The last attempt failed, timed out or was cancelled.
END = _fenced(f"status = :status::text, finished_at = :finished_at::timestamptz, {_SETBACK}")
#: The attempt failed or timed out, and another is allowed.
BACK_OFF = _fenced(f"{_DUE_AGAIN}, {_SETBACK}")
SNOOZE = _fenced(f"{_DUE_AGAIN}, attempt = attempt - 1, params = COALESCE(:params::jsonb, params)")
#: It was claimed and never started, so the attempt is not counted.
HAND_BACK = _fenced(
    f"status = '{Status.READY}', attempt = attempt - 1, started_at = NULL, claim = NULL"
)
REPORT_PROGRESS = _fenced("progress = :progress::jsonb")
MARK_AWAITED = _fenced("awaited = true")
