"""Signals, each sent with `job=`. A receiver that raises is logged and changes nothing."""

from __future__ import annotations

import logging
from typing import Any

from django.dispatch import Signal

__all__ = ["job_finished", "job_started", "job_timed_out", "possible_overrun"]

logger = logging.getLogger("task_coordinator")

#: An attempt is about to call its handler.
job_started = Signal()
#: The job has reached its final status.
job_finished = Signal()
#: An attempt has timed out. `job.status` tells whether another will follow.
job_timed_out = Signal()
#: The job starts in the place of a run that nobody could stop.
possible_overrun = Signal()

# `send_robust` lets SystemExit out, and itself raises for a failing receiver that has no name.
_ESCAPING = (Exception, SystemExit)


def send(signal: Signal, job: object) -> None:
    try:
        _log_failures(signal.send_robust(type(job), job=job), job)
    except _ESCAPING:
        logger.exception("A signal receiver raised for %s", job)


async def asend(signal: Signal, job: object) -> None:
    try:
        _log_failures(await signal.asend_robust(type(job), job=job), job)
    except _ESCAPING:
        logger.exception("A signal receiver raised for %s", job)


def _log_failures(responses: list[tuple[Any, Any]], job: object) -> None:
    for receiver, response in responses:
        if isinstance(response, Exception):
            logger.error("The signal receiver %r raised for %s", receiver, job, exc_info=response)
