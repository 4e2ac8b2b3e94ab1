from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connections

from task_coordinator import definitions, registry
from task_coordinator.durations import parse_duration, parse_size
from task_coordinator.exceptions import UnknownMethod
from task_coordinator.management.common import add_database_argument, flag, usable_database
from task_coordinator.options import Misconfigured, integer
from task_coordinator.processor import logs
from task_coordinator.processor.board import MOST_SLOTS
from task_coordinator.processor.child import Orders
from task_coordinator.processor.supervisor import Supervisor
from task_coordinator.processor.upkeep import Upkeep


class Command(BaseCommand):
    help = "Runs jobs and ticks schedules, until SIGTERM or SIGINT."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        names: dict[str, Any] = {"action": "append", "metavar": "NAME"}
        add("--method", **names, help="Serve this method, or those of a glob. Default: all.")
        add("--exclude-method", **names, help="Do not serve this method, or those of a glob.")
        add(
            "--processes",
            type=flag(integer(1, 256)),
            default=min(max(os.cpu_count() or 1, 2), 4),
            metavar="N",
            help="Worker processes. Default: the CPU count, from 2 to 4.",
        )
        add(
            "--concurrency",
            type=flag(integer(1, MOST_SLOTS)),
            default=1,
            metavar="N",
            help="Slots in each worker: threads for sync handlers, tasks for async ones.",
        )
        add("--burst", action="store_true", help="Exit once nothing that it serves is due.")
        add(
            "--max-jobs",
            type=flag(integer(1, 10**12)),
            metavar="N",
            help="Replace a worker after this many jobs.",
        )
        add(
            "--max-memory",
            type=flag(parse_size),
            metavar="SIZE",
            help="Replace a worker between jobs once it uses this much, such as 500MB.",
        )
        add(
            "--shutdown-timeout",
            type=flag(parse_duration),
            metavar="DURATION",
            help="How long a stop waits for running jobs, such as 25s. Default: until they end.",
        )
        add(
            "--health-file",
            type=Path,
            metavar="PATH",
            help="Touch this file at each heartbeat, for a liveness probe.",
        )
        add_database_argument(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            handlers = registry.select(
                _names(options["method"]), _names(options["exclude_method"]) or ()
            )
            schedules = definitions.declared()
        except (Misconfigured, UnknownMethod) as error:
            raise CommandError(error) from None
        using = usable_database(options["database"])
        health_file = options["health_file"] and Path(options["health_file"])
        if health_file and not os.access(health_file.parent, os.W_OK):
            raise CommandError(f"--health-file: cannot write in {health_file.parent}.")
        processes, slots = options["processes"], options["concurrency"]
        orders = Orders(
            using=using,
            methods=[method for method in handlers if method in registry.entries()],
            slots=slots,
            max_jobs=options["max_jobs"],
            max_memory=_parsed(parse_size, options["max_memory"]),
            verbosity=options["verbosity"],
            database_names={alias: connections.settings[alias]["NAME"] for alias in connections},
        )
        logs.configure(orders.verbosity)
        if orders.verbosity:
            self.stdout.write(
                f"Serving {_listing(orders.methods)} with {processes} x {slots} slots,"
                f" on the database {using!r} (process {os.getpid()})."
                + (f" Schedules: {_listing([*schedules])}." if schedules else "")
            )
            self.stdout.flush()
        upkeep = Upkeep(using, handlers, processes * slots, options["burst"], health_file)
        patience = _parsed(parse_duration, options["shutdown_timeout"])
        if failure := Supervisor(orders, upkeep, processes, patience, options["burst"]).run():
            raise CommandError(failure)


def _names(given: list[str] | str | None) -> list[str] | None:
    """call_command() passes one name as it is, and people list several with commas."""
    if given is None:
        return None
    values = [given] if isinstance(given, str) else given
    return [n for v in values for n in ([v] if v in registry.entries() else v.split(","))]


def _parsed(parser: Any, value: Any) -> Any:
    """call_command() passes its keywords around argparse."""
    return parser(value) if isinstance(value, str) else value


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return ", ".join(names[:20]) + more
