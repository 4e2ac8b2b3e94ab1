"""Sends the framework's signals for a task's start and end, at no cost while nobody listens."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from django.core.signals import setting_changed
from django.dispatch import Signal

from task_coordinator import queues, registry
from task_coordinator.backend import calls, results
from task_coordinator.backend.framework import InvalidTask, TaskResult, signals, task_backends
from task_coordinator.processor.threads import is_processor_thread
from task_coordinator.signals import job_finished

if TYPE_CHECKING:
    from task_coordinator.models import Job

_LOG_RECEIVERS = {id(signals.log_task_started), id(signals.log_task_finished)}


def is_heard(signal: Signal) -> bool:
    """The framework's log lines repeat the processor's, so they count only if a site asks."""
    return bool(signals.logger.level or signals.logger.handlers) or any(
        entry[0][0] not in _LOG_RECEIVERS for entry in signal.receivers
    )


def send(signal: Signal, result: TaskResult[..., Any]) -> None:
    """Django logs a receiver that raises."""
    signal.send_robust(type(task_backends[result.backend]), task_result=result)


class _Relay:
    """Sends task_finished for job_finished, which is sent however and wherever a job ends.

    Any receiver of job_finished slows a processor, so there it detaches while nobody listens.
    """

    def __init__(self) -> None:
        self._is_attached = False
        setting_changed.connect(self._follow_settings)

    def attach_if_heard(self) -> None:
        if not self._is_attached and is_heard(signals.task_finished):
            self.switch(on=True)

    def _follow_settings(self, setting: str, **_: object) -> None:
        if setting == "TASKS":
            self.switch(on=bool(queues.backends()))

    def switch(self, on: bool) -> None:
        (job_finished.connect if on else job_finished.disconnect)(self._receive)
        self._is_attached = on

    def _receive(self, job: Job, **_: object) -> None:
        if not is_heard(signals.task_finished):
            if is_processor_thread():
                self.switch(on=False)
        elif job.method in registry.task_queues():
            try:
                call = calls.load(job)
            except InvalidTask:
                return  # There is no task to tell of. The job's own error says why.
            send(signals.task_finished, results.of(job, call))


relay = _Relay()
