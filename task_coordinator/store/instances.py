"""Job instances that agree with their rows, made without asking the ORM."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any

from task_coordinator.models import Job
from task_coordinator.models.routing import Pinned
from task_coordinator.values import instants


def builder(
    using: str, shared: Mapping[str, Any], names: Sequence[str]
) -> Callable[[Sequence[Any]], Job]:
    """Makes a saved Job of a row. With the model's constructor, a drain is 40% slower."""
    template = {**_blank_job(), **shared}

    def build(row: Sequence[Any]) -> Job:
        job = object.__new__(Job)
        job.__dict__ = values = template.copy()
        values.update(zip(names, row))  # noqa: B905 (a row may carry more than its job needs)
        state = values["_state"] = Pinned()
        state.db = using
        return job

    return build


def update(job: Job, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        vars(job)[name] = instants.for_users(value) if isinstance(value, datetime) else value


@cache
def _blank_job() -> dict[str, Any]:
    return dict(vars(Job()))
