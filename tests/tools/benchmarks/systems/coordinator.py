"""This project, through its public API and `runprocessor`, at default logging."""

import asyncio
import signal
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta

import django

import task_coordinator

from .base import System, manage, python
from .django_tasks import TasksSystem

HANDLERS = "tests.tools.benchmarks.project.handlers"


@dataclass(frozen=True)
class Ours(System):
    options: dict = field(default_factory=dict)  # of the handler
    keywords: dict = field(default_factory=dict)  # of schedule(), each a function of the params
    methods: int = 1  # registered: "work", "work1", "work2"...
    spread: bool = False  # Deal the jobs out over all methods, at five priorities.
    asynchronous: bool = False  # Add jobs by aschedule().
    extra_settings: dict = field(default_factory=dict)
    storage: str = "postgresql"
    prepare_table: Callable | None = None  # Given --scale, fills a database for all its trials.

    name = "ours"
    package = "task_coordinator"
    table = "task_coordinator_job"
    # Rows that a table is prepared with have ids below zero.
    unfinished = "id > 0 AND status IN ('scheduled', 'blocked', 'ready', 'running')"

    @property
    def method_names(self):
        return ["work", *(f"work{number}" for number in range(1, self.methods))]

    def settings(self):
        handler = {"handle": f"{HANDLERS}.{self.handler}", **self.options}
        others = self.extra_settings.get("JOB_HANDLERS", {})
        return {
            "INSTALLED_APPS": [self.package],
            **self.extra_settings,
            "JOB_HANDLERS": dict.fromkeys(self.method_names, handler) | others,
        }

    def commands(self):
        return [manage("runprocessor", "--processes", self.processes, "--concurrency", self.slots)]

    def add(self, params, delay=None):
        keywords = {name: of(params) for name, of in self.keywords.items()}
        if delay is not None:
            keywords["delay"] = timedelta(seconds=delay)
        task_coordinator.schedule("work", params, **keywords)

    def add_each(self, many):
        async def add_all():
            for params in many:
                await task_coordinator.aschedule("work", params)

        if self.asynchronous:
            asyncio.run(add_all())
        else:
            super().add_each(many)

    def add_many(self, many):
        if not self.spread:
            task_coordinator.schedule_many("work", many, **self.keywords)
            return
        names = self.method_names
        groups = defaultdict(list)
        for n, params in enumerate(many):
            groups[names[n % len(names)], n // len(names) % 5].append(params)
        for (method, priority), group in groups.items():
            task_coordinator.schedule_many(method, group, priority=priority)

    def ended_as_expected(self):
        status = "failed" if self.handler == "fail" else "succeeded"
        return self.count(f"id > 0 AND status = '{status}'")


class Embedded(Ours):
    """A `Processor` inside each process, with no supervisor."""

    def commands(self):
        return [python("tests.tools.benchmarks.systems")] * self.processes

    def serve(self):
        django.setup()
        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        processor = task_coordinator.Processor(concurrency=self.slots)
        processor.start()
        stop.wait()
        processor.stop()


class OursTasks(TasksSystem):
    name = Ours.name
    package = Ours.package
    backend = "task_coordinator.backend.TaskBackend"
    table = Ours.table
    unfinished = Ours.unfinished
    succeeded = "status = 'succeeded'"
    commands = Ours.commands
