"""The state of the whole cluster at one moment."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta

from task_coordinator.db import database
from task_coordinator.health import problems
from task_coordinator.health.methods import MethodHealth, methods
from task_coordinator.health.processors import ProcessorHealth, processors
from task_coordinator.health.throughput import Throughput

MAX_WAIT = timedelta(minutes=5)


@dataclass(frozen=True)
class Report:
    now: datetime
    methods: list[MethodHealth]
    #: The live ones.
    processors: list[ProcessorHealth]
    throughput: Throughput
    problems: list[problems.Problem]


def report(using: str, max_wait: timedelta = MAX_WAIT) -> Report:
    with database(using).following_indexes():
        now = database(using).now()
        live = [processor for processor in processors(using) if processor.is_live]
        throughput = Throughput(using, now)
        by_method = methods(using, now, live, throughput)
        found = problems.find(using, now, max_wait, by_method, live)
    return Report(now, by_method, live, throughput, found)
