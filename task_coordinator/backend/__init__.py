"""A backend for Django's Tasks framework. A task is a job of the method `tasks.<queue>`.

@task loads this package, perhaps before the apps are ready, so it imports no model.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from django.apps import apps
from django.core import checks

import task_coordinator
from task_coordinator.backend import calls, framework, results
from task_coordinator.backend.announcing import relay
from task_coordinator.backend.framework import (
    BaseTaskBackend,
    InvalidTask,
    Task,
    TaskResult,
)
from task_coordinator.config import definitions, options, queues, registry
from task_coordinator.config.options import Code, Misconfigured
from task_coordinator.exceptions import InvalidValue
from task_coordinator.values.spelling import quote

if TYPE_CHECKING:
    from task_coordinator.scheduler import Scheduler

__all__ = ["TaskBackend"]

P = ParamSpec("P")
R = TypeVar("R")

_parse_id = options.integer(1, 2**63 - 1)


class TaskBackend(BaseTaskBackend):
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: Any) -> None:
        try:
            super().__init__(alias, params)
        except TypeError:  # QUEUES is malformed. The checks say how, if they get to run.
            super().__init__(alias, {**params, "QUEUES": []})

    @cached_property
    def scheduler(self) -> Scheduler:
        return task_coordinator.Scheduler(self.options.get("database"))

    @cached_property
    def _framework(self) -> framework.Framework:
        """The one that made this instance. Each makes its own from the TASKS setting."""
        default, *others = framework.in_use()
        owners = (each for each in others if self in each.backends.all(initialized_only=True))
        return next(owners, default)

    @property
    def task_class(self) -> Any:  # type: ignore[override]
        return self._framework.base.Task

    def validate_task(self, task: Task[..., Any]) -> None:
        with framework.of_task(task).own_errors():
            super().validate_task(task)

    def enqueue(self, task: Task[P, R], args: Any, kwargs: Any) -> TaskResult[P, R]:
        """Adds the job, as part of the current transaction if there is one."""
        own = framework.of_task(task)
        with own.own_errors():
            super().validate_task(task)
            method, params = calls.store(self.alias, task, args, kwargs)
        relay.attach_if_heard()
        # A task cannot tell "no priority" from 0, so 0 leaves it to the queue.
        keywords: Any = {"priority": int(task.priority)} if task.priority else {}
        job = self.scheduler.schedule(method, params, task.run_after, **keywords)
        result = results.of(job, calls.Call(task, params["args"], params["kwargs"]))
        own.signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> TaskResult[..., Any]:
        from task_coordinator.models import Job

        does_not_exist = self._framework.exceptions.TaskResultDoesNotExist
        jobs = Job.objects.using(self.scheduler.database).filter(
            method__in=[*registry.task_queues()]
        )
        try:
            job = jobs.get(pk=_parse_id(result_id)).pin()
        except (InvalidValue, Job.DoesNotExist):
            raise does_not_exist(
                f"No task has the id {quote(result_id)}. A finished one may have been pruned."
            ) from None
        try:
            return results.of(job, calls.load(job))
        except InvalidTask as error:
            raise does_not_exist(f"Job {job.pk} has no result: {error}") from error


@checks.register("task_coordinator")
def check_installed(**_: Any) -> Iterator[checks.CheckMessage]:
    if queues.backends() and not apps.is_installed("task_coordinator"):
        yield checks.Error(
            'TASKS uses this app\'s backend. Add "task_coordinator" to INSTALLED_APPS.',
            id=f"task_coordinator.E{Code.NOT_INSTALLED:03}",
        )


@checks.register("task_coordinator")
def check_scheduled_tasks(**_: Any) -> Iterator[checks.CheckMessage]:
    with suppress(Misconfigured):  # Reported by the check of the settings.
        for name, schedule in definitions.declared().items():
            try:
                if schedule.method in registry.task_queues():
                    calls.parse(schedule.params)
            except InvalidTask as error:
                yield checks.Error(
                    f'JOB_SCHEDULES[{quote(name)}]["params"]: {error}',
                    id=f"task_coordinator.E{Code.CANNOT_IMPORT:03}",
                )
