"""A backend for Django's Tasks framework. A task is a job of the method `tasks.<queue>`.

@task loads this package, perhaps before the apps are ready, so it imports no model.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from django.core import checks

import task_coordinator
from task_coordinator import definitions, options, registry
from task_coordinator.backend import calls, results
from task_coordinator.backend.announcing import relay
from task_coordinator.backend.framework import (
    BaseTaskBackend,
    InvalidTask,
    Task,
    TaskResult,
    TaskResultDoesNotExist,
    signals,
)
from task_coordinator.exceptions import InvalidValue
from task_coordinator.options import Code, Misconfigured
from task_coordinator.spelling import quote
from task_coordinator.store import tables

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

    def enqueue(self, task: Task[P, R], args: Any, kwargs: Any) -> TaskResult[P, R]:
        """Adds the job, as part of the current transaction if there is one."""
        self.validate_task(task)
        relay.attach_if_heard()
        method, params = calls.store(self.alias, task, args, kwargs)
        # A task cannot tell "no priority" from 0, so 0 leaves it to the queue.
        keywords: Any = {"priority": int(task.priority)} if task.priority else {}
        job = self.scheduler.schedule(method, params, task.run_after, **keywords)
        result = results.of(job, calls.Call(task, params["args"], params["kwargs"]))
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> TaskResult[..., Any]:
        jobs = tables.jobs(self.scheduler.database).filter(method__in=[*registry.task_queues()])
        try:
            job = jobs.get(pk=_parse_id(result_id)).pin()
        except (InvalidValue, tables.Job.DoesNotExist):
            raise TaskResultDoesNotExist(
                f"No task has the id {quote(result_id)}. A finished one may have been pruned."
            ) from None
        try:
            return results.of(job, calls.load(job))
        except InvalidTask as error:
            raise TaskResultDoesNotExist(f"Job {job.pk} has no result: {error}") from error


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
