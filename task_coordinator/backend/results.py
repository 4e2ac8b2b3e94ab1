"""A job, as the TaskResult that Django's Tasks framework shows of it."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from task_coordinator.backend import framework
from task_coordinator.backend.calls import Call
from task_coordinator.backend.framework import TaskResult
from task_coordinator.values.statuses import UNSUCCESSFUL, WAITING, Status

if TYPE_CHECKING:
    from task_coordinator.models import Attempt, Job

_STATUSES: dict[str, str] = {
    **dict.fromkeys(WAITING, "READY"),
    Status.RUNNING: "RUNNING",
    Status.SUCCEEDED: "SUCCESSFUL",
    **dict.fromkeys(UNSUCCESSFUL, "FAILED"),
}
#: What stands for the exception of an attempt that raised none of its own.
_STAND_INS: dict[str, str] = {
    Status.TIMED_OUT: "builtins.TimeoutError",
    Status.CANCELLED: "asyncio.CancelledError",
}
_CHAIN = re.compile(r"\n\n(?:During handling of the above|The above exception was the).*:\n\n")
# The frames of a traceback are indented. Those of an exception group also stand behind a bar.
_CLASS = re.compile(r"^(?:  \| )?(\w[\w.<>]*)(?::|$)", re.MULTILINE)


def of(job: Job, call: Call) -> TaskResult[Any, Any]:
    base = framework.of_task(call.task).base
    has_history = job.attempt > (job.status in (Status.RUNNING, Status.SUCCEEDED))
    history = list(job.history.using(job.database)) if has_history else []
    errors = [(_class_path(attempt), attempt.error) for attempt in history]
    if job.status == Status.CANCELLED and not (history and history[-1].status == Status.CANCELLED):
        errors.append((_STAND_INS[job.status], job.error))
    # A job's row names only the last worker to have claimed it.
    workers = ["unknown"] * (job.attempt - 1) + [f"{job.processor}-{job.worker}"]
    result: TaskResult[Any, Any] = base.TaskResult(
        task=call.task,
        id=str(job.pk),
        status=base.TaskResultStatus(_STATUSES[job.status]),
        enqueued_at=job.created_at,
        started_at=history[0].started_at if history else job.started_at,
        last_attempted_at=job.started_at,
        finished_at=job.finished_at,
        args=call.args,
        kwargs=call.kwargs,
        backend=call.task.backend,
        errors=[
            base.TaskError(exception_class_path=path, traceback=f"{text}\n")
            for path, text in errors
        ],
        worker_ids=workers[: job.attempt],
    )
    if job.status == Status.SUCCEEDED:
        object.__setattr__(result, "_return_value", job.result)
    return result


def _class_path(attempt: Attempt) -> str:
    if path := attempt.exception or _STAND_INS.get(attempt.status):
        return path
    # The rows of format 1 have the class only in their traceback.
    match = _CLASS.search(_CHAIN.split(attempt.error)[-1])
    name = match[1] if match else "Exception"
    return name if "." in name else f"builtins.{name}"
