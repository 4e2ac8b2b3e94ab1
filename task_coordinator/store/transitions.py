"""The state machine. Each function gives the columns that one transition writes.

    add ─┬─▶ scheduled ──promote──▶ ready ──claim──▶ running ──succeed──▶ succeeded
         │      ▲    └──promote──┐   ▲  ▲               │ └──────end────▶ failed, timed-out
         │   unblock             ▼   │  └───hand_back───┤                    or cancelled
         └──▶ blocked ◀──────────┴─take_turn            └─back_off, snooze─▶ scheduled

`cancel` ends any waiting job, `reschedule` moves it, and `retry` reopens an unsuccessful one.
Nothing else decides a status. The two that run for every job are SQL.
"""

from datetime import datetime, timedelta
from typing import Any, TypeAlias

from django.db.models import Case, F, When

Changes: TypeAlias = dict[str, Any]


def add(run_at: datetime, serial_key: str | None, has_needs: bool, now: datetime) -> str:
    if has_needs:
        return "blocked"
    if run_at > now:
        return "scheduled"
    return "blocked" if serial_key else "ready"


def add_sql(is_later: str, is_serial: bool) -> dict[str, str]:
    """`add`, for a job with no dependencies."""
    if not is_serial:
        return {"status": f"CASE WHEN {is_later} THEN 'scheduled' ELSE 'ready' END"}
    return {
        "status": f"CASE WHEN {is_later} THEN 'scheduled' ELSE 'blocked' END",
        "turn": f"CASE WHEN {is_later} THEN NULL ELSE 'asking' END",
    }


def unblock() -> Changes:
    """Its dependencies are met. `promote` takes it on from here."""
    return {"status": "scheduled"}


def promote_sql() -> str:
    """It is due. With a serial key it joins that key's line, unless it still has the turn."""
    joins_line = "serial_key IS NOT NULL AND turn IS NULL"
    return f"""status = CASE WHEN {joins_line} THEN 'blocked' ELSE 'ready' END,
        turn = CASE WHEN {joins_line} THEN 'asking' ELSE turn END"""


def take_turn() -> Changes:
    return {"status": "ready", "turn": "held"}


def claim_sql(now: str) -> str:
    # Without its dedupe key, a job that comes back cannot collide with a newer twin.
    return f"""status = 'running', attempt = attempt + 1, started_at = {now}, dedupe_key = NULL,
        claim = %(token)s, processor = %(processor)s, worker = %(worker)s"""


def succeed_sql(result: str, note: str, started_at: str, finished_at: str) -> str:
    return f"""status = 'succeeded', result = {result}, error = {note},
        started_at = {started_at}, finished_at = {finished_at}"""


def hand_back(attempt: int) -> Changes:
    """It was claimed and never started, so the attempt is not counted."""
    return {"status": "ready", "attempt": attempt - 1, "started_at": None, "claim": None}


def back_off(now: datetime, delay: timedelta) -> Changes:
    """The attempt failed or timed out, and another is allowed."""
    return {"status": "scheduled" if delay else "ready", "run_at": now + delay, "expires_at": None}


def snooze(now: datetime, delay: timedelta, attempt: int) -> Changes:
    return back_off(now, delay) | {"attempt": attempt - 1}


def end(status: str, now: datetime) -> Changes:
    """The last attempt failed, timed out or was cancelled."""
    return {"status": status, "finished_at": now}


def cancel(now: datetime, reason: str) -> Changes:
    return end("cancelled", now) | {"error": reason, "dedupe_key": None}


def reschedule(run_at: datetime, has_needs: bool) -> Changes:
    return {"status": "blocked" if has_needs else "scheduled", "run_at": run_at}


def retry(now: datetime, has_needs: bool) -> Changes:
    return reschedule(now, has_needs) | {
        # One more attempt. A job that never started keeps all that its handler allows.
        "retries": Case(When(attempt__gt=0, then=F("attempt")), default=None),
        "finished_at": None,
        "expires_at": None,
        "cancel_requested": False,
        "claim": None,
    }
