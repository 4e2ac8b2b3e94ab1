"""Saves what handlers report with `set_progress`."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from task_coordinator.db import database
from task_coordinator.store import querysets, transitions
from task_coordinator.values import payloads

#: By job id and claim token.
Reports: TypeAlias = Mapping[tuple[int, int], dict[str, Any]]


def save(using: str, reports: Reports) -> None:
    """Passes over locked rows: progress is not worth a wait."""
    with database(using).transaction():
        jobs = querysets.jobs(using).filter(id__in=[pk for pk, _ in reports])
        locked = set(querysets.lock_skipping(jobs).values_list("id", "claim"))
        rows = [row(*key, report) for key, report in reports.items() if key in locked]
        transitions.REPORT_PROGRESS.apply_each(using, rows)


def row(pk: int, token: int, report: dict[str, Any]) -> dict[str, Any]:
    encoded = payloads.encode(report, payloads.NO_SIZE_LIMIT, "progress")
    return {"id": pk, "token": token, "progress": encoded}
