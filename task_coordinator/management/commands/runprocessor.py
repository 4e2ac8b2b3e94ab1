from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connections

from task_coordinator.config import definitions, registry
from task_coordinator.config.options import Misconfigured, Parser, argument, integer, optional
from task_coordinator.config.registry import parse_patterns
from task_coordinator.exceptions import InvalidValue, UnknownMethod
from task_coordinator.management.common import add_database_argument, usable_database
from task_coordinator.processor.runtime import logs
from task_coordinator.processor.runtime.shared_state import MOST_SLOTS
from task_coordinator.processor.supervisor.reloader import Reloader
from task_coordinator.processor.supervisor.supervisor import Supervisor
from task_coordinator.processor.supervisor.worker_main import WorkerConfig
from task_coordinator.processor.upkeep.upkeep import Upkeep
from task_coordinator.values.durations import parse_duration, parse_size
from task_coordinator.values.spelling import quote


class Flag(NamedTuple):
    """It is parsed after argparse, which call_command() would pass its keywords around."""

    metavar: str
    parse: Parser
    help: str
    action: str = "store"


def _parse_health_file(given: object) -> Path:
    if not isinstance(given, str | Path):
        raise InvalidValue(f"{quote(given)} is not a path.")
    if (path := Path(given)).is_dir():
        raise InvalidValue(f"{path} is a directory. Name a file in it.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InvalidValue(f"cannot write in {path.parent}.")
    return path


FLAGS = {
    "method": Flag(
        "NAME", parse_patterns, "Serve this method, or those of a glob. Default: all.", "append"
    ),
    "exclude_method": Flag(
        "NAME", parse_patterns, "Do not serve this method, or those of a glob.", "append"
    ),
    "processes": Flag(
        "N", integer(1, 256), "Worker processes. Default: the CPU count, from 2 to 4."
    ),
    "concurrency": Flag(
        "N",
        integer(1, MOST_SLOTS),
        "Slots in each worker: threads for sync handlers, tasks for async ones. Default: 1.",
    ),
    "max_jobs": Flag("N", integer(1, 10**12), "Replace a worker after this many jobs."),
    "max_memory": Flag(
        "SIZE", parse_size, "Replace a worker between jobs once it uses this much, such as 500MB."
    ),
    "shutdown_timeout": Flag(
        "DURATION",
        parse_duration,
        "How long a stop waits for running jobs, such as 25s. Default: until they end.",
    ),
    "health_file": Flag(
        "PATH", _parse_health_file, "Touch this file at each heartbeat, for a liveness probe."
    ),
}


class Command(BaseCommand):
    help = "Runs jobs and ticks schedules, until SIGTERM or SIGINT."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        for name, flag in FLAGS.items():
            add(_spelled(name), metavar=flag.metavar, help=flag.help, action=flag.action)
        add("--burst", action="store_true", help="Exit once nothing that it serves is due.")
        add("--reload", action="store_true", help="Restart when the code changes, in development.")
        add_database_argument(parser)

    def execute(self, *args: Any, **options: Any) -> str | None:
        if options.get("reload"):
            # The checks are left to each restart, so that a mistake can be mended meanwhile.
            self.requires_system_checks = []
        return super().execute(*args, **options)

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            flags = {
                name: argument(_spelled(name), optional(flag.parse), options[name])
                for name, flag in FLAGS.items()
            }
        except InvalidValue as error:
            raise CommandError(error, returncode=2) from None
        logs.configure(options["verbosity"])
        if options["reload"]:
            self._reload(options)
        else:
            self._serve(options | flags)

    def _reload(self, options: dict[str, Any]) -> None:
        if options["burst"]:
            raise CommandError("Give --reload or --burst, not both.", returncode=2)
        kept = {name: options[name] for name in (*FLAGS, "database", "verbosity", "skip_checks")}
        if code := Reloader("runprocessor", kept).run():
            raise CommandError("The processor did not stop cleanly.", returncode=max(code, 1))

    def _serve(self, options: dict[str, Any]) -> None:
        try:
            chosen, excluded = options["method"], options["exclude_method"] or ()
            handlers = registry.select(chosen and _split(chosen), _split(excluded))
            schedules = definitions.declared()
        except (Misconfigured, UnknownMethod) as error:
            raise CommandError(error) from None
        using, burst = usable_database(options["database"]), options["burst"]
        processes = options["processes"] or min(max(os.cpu_count() or 1, 2), 4)
        config = WorkerConfig(
            using=using,
            methods=[method for method in handlers if method in registry.entries()],
            slots=options["concurrency"] or 1,
            max_jobs=options["max_jobs"],
            max_memory=options["max_memory"],
            verbosity=options["verbosity"],
            database_names={alias: connections.settings[alias]["NAME"] for alias in connections},
        )
        if config.verbosity:
            self.stdout.write(
                f"Serving {_listing(config.methods)} with {processes} x {config.slots} slots,"
                f" on the database {using!r} (process {os.getpid()})."
                + (f" Schedules: {_listing([*schedules])}." if schedules else "")
            )
            self.stdout.flush()
        upkeep = Upkeep(using, handlers, processes * config.slots, burst, options["health_file"])
        supervisor = Supervisor(config, upkeep, processes, options["shutdown_timeout"], burst)
        if failure := supervisor.run():
            raise CommandError(failure)


def _spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def _split(values: Iterable[str]) -> list[str]:
    """People list several names with commas."""
    return [n for v in values for n in ([v] if v in registry.entries() else v.split(","))]


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return ", ".join(names[:20]) + more
