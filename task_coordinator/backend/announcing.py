"""Sends task_finished, at no cost while nobody listens."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from django.core.signals import setting_changed

from task_coordinator.backend import calls, framework, results
from task_coordinator.backend.framework import InvalidTask
from task_coordinator.config import queues, registry
from task_coordinator.processor.runtime.threads import is_processor_thread
from task_coordinator.signals import job_finished
from task_coordinator.values.statuses import Status

if TYPE_CHECKING:
    from task_coordinator.models import Job


class _Relay:
    """Sends task_finished for job_finished, which is sent however and wherever a job ends.

    Any receiver of job_finished slows a drain by 15%, so it detaches there while nobody listens.
    """

    def __init__(self) -> None:
        self._is_attached = False
        setting_changed.connect(self._follow_settings)

    def attach_if_heard(self) -> None:
        if not self._is_attached and _is_heard():
            self.switch(on=True)

    def _follow_settings(self, setting: str, **_: object) -> None:
        if setting == "TASKS":
            self.switch(on=bool(queues.backends()))

    def switch(self, on: bool) -> None:
        (job_finished.connect if on else job_finished.disconnect)(self._receive)
        self._is_attached = on

    def _receive(self, job: Job, **_: object) -> None:
        if not _is_heard():
            if is_processor_thread():
                self.switch(on=False)
        elif job.method in registry.task_queues():
            _send_finished(job)


def _is_heard() -> bool:
    return any(each.is_heard(each.signals.task_finished) for each in framework.in_use())


def _send_finished(job: Job) -> None:
    try:
        call = calls.load(job)
    except InvalidTask:
        return None  # There is no task to tell of. The job's own error says why.
    own, result = framework.of_task(call.task), results.of(job, call)
    if (exception := _exception_of(job)) is None:
        return own.send(own.signals.task_finished, result)
    # Send it while the exception is being handled, as receivers read sys.exc_info().
    traceback = exception.__traceback__
    try:
        raise exception
    except BaseException:
        exception.__traceback__ = traceback
        own.send(own.signals.task_finished, result)


def _exception_of(job: Job) -> BaseException | None:
    if job.status == Status.TIMED_OUT:
        return TimeoutError(job.error)
    if job.status == Status.CANCELLED:
        return asyncio.CancelledError(job.error)
    return job._exception


relay = _Relay()
