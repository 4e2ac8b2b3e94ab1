"""A call of a task, as a job's params hold it."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

from django.utils.module_loading import import_string

from task_coordinator.backend.framework import InvalidTask, Task, is_task, normalize_json
from task_coordinator.config import queues, registry
from task_coordinator.values.spelling import quote

if TYPE_CHECKING:
    from task_coordinator.models import Job

AnyTask: TypeAlias = "Task[..., Any]"


class Call(NamedTuple):
    task: AnyTask
    args: list[Any]
    kwargs: dict[str, Any]


def as_json(value: object) -> Any:
    """The value after the round trip through JSON that Django documents for tasks."""
    return json.loads(json.dumps(normalize_json(value)))


def store(
    alias: str, task: AnyTask, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    """The method and the params of the job that makes the call."""
    find(task.module_path)
    params = as_json({"task": task.module_path, "args": args, "kwargs": kwargs})
    known = registry.task_queues()
    if (method := queues.PREFIX + task.queue_name) not in known:
        # QUEUES allows any name, but a processor can serve only those that it knows.
        method, params["queue"] = queues.PREFIX + queues.DEFAULT, task.queue_name
    if method in known and known[method].alias != alias:
        params["backend"] = alias
    if task.run_after:
        params["run_after"] = task.run_after.isoformat()
    return method, params


def parse(params: object) -> Call:
    """The call, with the task as it is declared. Params may be written by hand."""
    if not isinstance(params, dict) or not isinstance(params.get("task"), str):
        raise InvalidTask('params need "task": the dotted path of a function with @task.')
    args, kwargs = params.get("args", []), params.get("kwargs", {})
    if not isinstance(args, list) or not isinstance(kwargs, dict):
        raise InvalidTask('in params, "args" must be a list and "kwargs" a dict.')
    return Call(find(params["task"]), args, kwargs)


def load(job: Job) -> Call:
    """The call, with the task as it was enqueued."""
    task, args, kwargs = parse(params := job.params)
    enqueued: dict[str, Any] = {
        "backend": params.get("backend") or registry.task_queues()[job.method].alias,
        "queue_name": params.get("queue") or job.method.removeprefix(queues.PREFIX),
        "priority": job.priority,
        "run_after": datetime.fromisoformat(at) if (at := params.get("run_after")) else None,
    }
    if any(getattr(task, name) != value for name, value in enqueued.items()):
        task = task.using(**enqueued)
    return Call(task, args, kwargs)


def parameter_names(params: object) -> list[str]:
    """The name that each of the call's positional arguments has in the task, if that is known."""
    try:
        task, args, _ = parse(params)
    except Exception:  # Importing a module can raise anything.
        return []
    names = []
    for parameter in [*inspect.signature(task.func).parameters.values()][task.takes_context :]:
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [parameter.name] * len(args)
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(parameter.name)
    return names


def find(path: str) -> AnyTask:
    """Only what @task has declared: a row in the database must not choose any other function."""
    try:
        # Importing a package's __main__ would run it.
        found = None if "__main__" in path.split(".") else import_string(path)
    except (ImportError, ValueError, TypeError) as error:
        raise InvalidTask(f"cannot import the task {quote(path)} ({error}).") from error
    if not is_task(found):
        raise InvalidTask(
            f"{quote(path)} is not a task. Put @task on the function, at the top level of a module"
            " that a worker can import."
        )
    return cast(AnyTask, found)
