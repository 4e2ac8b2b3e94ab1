"""What the backends of django.tasks share."""

import asyncio
from dataclasses import dataclass
from functools import cached_property

import django
from django.db import transaction

from .base import System


@dataclass(frozen=True)
class TasksSystem(System):
    asynchronous: bool = False  # Add jobs by aenqueue().

    backend = ""

    def settings(self):
        backport = [] if django.VERSION >= (6, 0) else ["django_tasks"]
        return {
            "INSTALLED_APPS": [*backport, self.package],
            "TASKS": {"default": {"BACKEND": self.backend}},
        }

    @cached_property
    def task(self):
        from ..project import tasks

        return getattr(tasks, self.handler)

    def add(self, params, delay=None):
        if delay is not None:
            raise NotImplementedError("No scenario defers a task.")
        self.task.enqueue(**params)

    def add_each(self, many):
        async def add_all():
            for params in many:
                await self.task.aenqueue(**params)

        if self.asynchronous:
            asyncio.run(add_all())
        else:
            super().add_each(many)

    def add_many(self, many):
        with transaction.atomic():
            super().add_each(many)
