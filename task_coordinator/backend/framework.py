"""Django's Tasks framework, and its backport.

Django 5.2 has only the backport. On Django 6 a site can have both, as Wagtail declares its tasks
with the backport. Each task then gets the classes, signals and exceptions of its own framework.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import django
from django.dispatch import Signal

if TYPE_CHECKING or django.VERSION >= (6, 0):
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.base import Task, TaskResult
    from django.tasks.exceptions import InvalidTask
    from django.utils.json import normalize_json
else:
    try:
        from django_tasks.backends.base import BaseTaskBackend
    except ModuleNotFoundError as error:
        raise ImportError(
            "Django 5.2 has no Tasks framework. Install this app with its `tasks` extra,"
            ' or run: pip install "django-tasks>=0.12"'
        ) from error
    from django_tasks.base import Task, TaskResult
    from django_tasks.exceptions import InvalidTaskError as InvalidTask
    from django_tasks.utils import normalize_json

__all__ = ["BaseTaskBackend", "InvalidTask", "Task", "TaskResult", "normalize_json"]

_BACKPORT = "django_tasks"
_DEFAULT = Task.__module__.removesuffix(".base")


class Framework:
    def __init__(self, package: str) -> None:
        self.backends = import_module(package).task_backends
        self.base: Any = import_module(f"{package}.base")
        self.signals: Any = import_module(f"{package}.signals")
        self.exceptions: Any = import_module(f"{package}.exceptions")
        invalid = "InvalidTaskError" if package == _BACKPORT else "InvalidTask"
        self._invalid_task = getattr(self.exceptions, invalid)
        self._log_receivers = {
            id(self.signals.log_task_started),
            id(self.signals.log_task_finished),
        }

        @dataclass(frozen=True, slots=True, kw_only=True)
        class JobContext(self.base.TaskContext):  # type: ignore[name-defined, misc]
            """Gives a task its job too, for `set_progress()` and `stopping`."""

            job: Any

        self.context_class = JobContext

    def is_heard(self, signal: Signal) -> bool:
        """Its own log lines repeat the processor's, so they count only if a site asks for them."""
        logger = self.signals.logger
        return bool(logger.level or logger.handlers) or any(
            entry[0][0] not in self._log_receivers for entry in signal.receivers
        )

    def send(self, signal: Signal, result: TaskResult[..., Any]) -> None:
        """Django logs a receiver that raises."""
        signal.send_robust(type(self.backends[result.backend]), task_result=result)

    @contextmanager
    def own_errors(self) -> Iterator[None]:
        try:
            yield
        except InvalidTask as error:
            if isinstance(error, self._invalid_task):
                raise
            raise self._invalid_task(*error.args) from None


_load = cache(Framework)


def in_use() -> list[Framework]:
    has_both = _DEFAULT != _BACKPORT and _BACKPORT in sys.modules
    return [_load(_DEFAULT), _load(_BACKPORT)] if has_both else [_load(_DEFAULT)]


def of_task(task: object) -> Framework:
    return _load(_DEFAULT if isinstance(task, Task) else _BACKPORT)


def is_task(value: object) -> bool:
    return isinstance(value, (Task, in_use()[-1].base.Task))
