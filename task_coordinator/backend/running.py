"""The handler of every queue."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable
from dataclasses import replace
from typing import TYPE_CHECKING

from asgiref.sync import sync_to_async

from task_coordinator.backend import announcing, calls, framework, results
from task_coordinator.backend.framework import normalize_json
from task_coordinator.execution import outcomes
from task_coordinator.store.attempts.claims import Kind, Outcome

if TYPE_CHECKING:
    from task_coordinator.models import Job


def run(job: Job) -> Outcome | Awaitable[Outcome]:
    announcing.relay.attach_if_heard()
    # A copy: the function may change its arguments, and task_finished must show the stored ones.
    task, args, kwargs = calls.parse(normalize_json(job.params))
    own = framework.of_task(task)
    is_heard = own.is_heard(own.signals.task_started)
    if is_heard or task.takes_context:
        result = results.of(job, calls.load(job))
        if is_heard:
            own.send(own.signals.task_started, result)
        if task.takes_context:
            args = [own.context_class(task_result=result, job=job), *args]
    if type(task).call is own.base.Task.call:
        value = task.func(*args, **kwargs)
    elif inspect.iscoroutinefunction(task.func):
        # call() then runs the coroutine on our event loop, where a timeout can cancel it.
        value = sync_to_async(task.call)(*args, **kwargs)
    else:
        value = task.call(*args, **kwargs)
    return _await(value) if inspect.isawaitable(value) else _success(value)


async def _await(value: Awaitable[object]) -> Outcome:
    return _success(await value)


def _success(value: object) -> Outcome:
    """Unlike a handler, a task does not fail by returning {"success": False}."""
    if value is None:
        return outcomes.of_return(None)
    outcome = outcomes.of_return(calls.as_json(value))
    return replace(outcome, kind=Kind.SUCCEEDED, error="" if outcome.result else outcome.error)
