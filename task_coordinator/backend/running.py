"""The handler of every queue."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from task_coordinator.backend import announcing, calls, results
from task_coordinator.backend.framework import TaskContext, normalize_json, signals
from task_coordinator.execution import outcomes
from task_coordinator.store.claims import Outcome

if TYPE_CHECKING:
    from task_coordinator.models import Job


@dataclass(frozen=True, slots=True, kw_only=True)
class JobContext(TaskContext):  # type: ignore[misc, type-arg]
    """Gives a task its job too, for `set_progress()` and `stopping`."""

    job: Job


def run(job: Job) -> Outcome | Awaitable[Outcome]:
    announcing.relay.attach_if_heard()
    # A copy: the function may change its arguments, and task_finished must show the stored ones.
    task, args, kwargs = calls.parse(normalize_json(job.params))
    is_heard = announcing.is_heard(signals.task_started)
    if is_heard or task.takes_context:
        result = results.of(job, calls.load(job))
        if is_heard:
            announcing.send(signals.task_started, result)
        if task.takes_context:
            args = [JobContext(task_result=result, job=job), *args]
    value = task.func(*args, **kwargs)
    return _await(value) if inspect.isawaitable(value) else _success(value)


async def _await(value: Awaitable[object]) -> Outcome:
    return _success(await value)


def _success(value: object) -> Outcome:
    """Unlike a handler, a task does not fail by returning {"success": False}."""
    if value is None:
        return outcomes.of_return(None)
    outcome = outcomes.of_return(calls.as_json(value))
    return replace(outcome, kind="succeeded", error="" if outcome.result else outcome.error)
