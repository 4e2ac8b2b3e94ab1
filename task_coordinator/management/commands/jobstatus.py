from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from task_coordinator.db import database
from task_coordinator.exceptions import InvalidValue
from task_coordinator.health import schedules
from task_coordinator.health.figures import Count, roughly
from task_coordinator.health.methods import MethodHealth
from task_coordinator.health.report import MAX_WAIT, Report, report
from task_coordinator.management.common import add_database_argument, usable_database
from task_coordinator.models import IntervalLock
from task_coordinator.values import instants
from task_coordinator.values.durations import parse_duration
from task_coordinator.values.statuses import Status

#: The most schedules that are listed, in text and in JSON. The admin has them all.
_LISTED, _LISTED_IN_JSON = 50, 1000


class Command(BaseCommand):
    help = "Shows the backlog, the processors, the schedules, and any problems."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--json", action="store_true", help="Print one JSON object.")
        parser.add_argument("--check", action="store_true", help="Exit 1 if there is a problem.")
        parser.add_argument(
            "--max-wait",
            default=MAX_WAIT,
            metavar="DURATION",
            help="A due job or a snapshot older than this is a problem. Default: 5min.",
        )
        add_database_argument(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            max_wait = parse_duration(options["max_wait"])
        except InvalidValue as error:
            raise CommandError(f"--max-wait: {error}", returncode=2) from None
        using = usable_database(options["database"])
        state = report(using, max_wait)
        stored = IntervalLock.objects.using(using)
        with database(using).following_indexes():
            most = _LISTED_IN_JSON if options["json"] else _LISTED
            listed = list(schedules.with_last_run(stored).order_by("name")[:most])
        unlisted = stored.count() - most if len(listed) == most else 0
        if options["json"]:
            document = _document(state, listed) | {"schedules_not_listed": unlisted}
            self.stdout.write(json.dumps(document, indent=2, default=_as_json))
        else:
            self._write_problems(state)
            self._write_tables(state, listed)
            if unlisted:
                self.stdout.write(f"... and {unlisted:,} more schedules.")
        if options["check"] and (count := len(state.problems)):
            raise CommandError(f"Found {count} problem{'s' * (count > 1)}.", returncode=1)

    def _write_problems(self, state: Report) -> None:
        if not state.problems:
            self.stdout.write("No problems.", self.style.SUCCESS)
        for problem in state.problems:
            self.stdout.write(_printable(f"Problem: {problem.message}"), self.style.ERROR)
            self.stdout.write(_printable(f"         {problem.cure}"))

    def _write_tables(self, state: Report, listed: list[Any]) -> None:
        self._write_table(
            "No methods.",
            "Method|Ready|Oldest wait|Running|Scheduled|Blocked|Failed|Succeeded (1h)|Failed (1h)",
            [
                [
                    method.name + " (paused)" * method.is_paused,
                    method.jobs[Status.READY],
                    "-" if method.oldest_wait is None else roughly(method.oldest_wait),
                    *(
                        method.jobs[status]
                        for status in (Status.RUNNING, Status.SCHEDULED, Status.BLOCKED)
                    ),
                    *(method.failed, method.succeeded_last_hour, method.failed_last_hour),
                ]
                for method in state.methods
            ],
        )
        self._write_table(
            "No live processors.",
            "Processor|Slots in use|Last heartbeat|Methods",
            [
                [
                    processor.lease,
                    f"{processor.slots_in_use} of {processor.lease.slots}",
                    f"{roughly(state.now - instants.aware(processor.lease.heartbeat_at))} ago",
                    Count(len(processor.lease.methods)),
                ]
                for processor in state.processors
            ],
        )
        self._write_table(
            "No schedules.",
            "Schedule|Rule|Next tick|Last run|Skipped",
            [
                [
                    schedule.name,
                    schedules.rule_in_words(schedule),
                    _next_tick(schedule, state.now),
                    schedule.last_status or "-",
                    Count(schedule.skipped),
                ]
                for schedule in listed
            ],
        )

    def _write_table(self, if_empty: str, headings: str, rows: Sequence[Sequence[object]]) -> None:
        self.stdout.write("")
        if not rows:
            self.stdout.write(if_empty)
            return
        lines = [headings.split("|"), *([_printable(str(cell)) for cell in row] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligns = [str.rjust if isinstance(cell, Count) else str.ljust for cell in rows[0]]
        for line in lines:
            cells = [align(*cell) for align, *cell in zip(aligns, line, widths, strict=True)]  # type: ignore[arg-type]
            style = self.style.MIGRATE_LABEL if line is lines[0] else None
            self.stdout.write("  ".join(cells).rstrip(), style)


def _next_tick(schedule: IntervalLock, now: datetime) -> str:
    if schedule.paused:
        return "paused"
    wait = instants.aware(schedule.next_run_at) - now
    return f"in {roughly(wait)}" if wait >= timedelta(0) else f"{roughly(-wait)} late"


def _printable(text: str) -> str:
    """A stored name must not drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _document(state: Report, listed: list[Any]) -> dict[str, Any]:
    return {
        "healthy": not state.problems,
        "now": state.now,
        "problems": [
            {"kind": problem.kind, "message": problem.message, "cure": problem.cure}
            for problem in state.problems
        ],
        "methods": [_method_document(method) for method in state.methods],
        "processors": [
            _pick(processor.lease, "host pid methods schedules slots started_at heartbeat_at")
            | {"slots_in_use": processor.slots_in_use}
            for processor in state.processors
        ],
        "schedules": [
            _pick(schedule, "name method paused next_run_at skipped last_run last_status")
            | {"rule": schedules.rule_in_words(schedule)}
            | {"from_settings": schedule.declared_by is not None}
            for schedule in listed
        ],
    }


def _method_document(method: MethodHealth) -> dict[str, Any]:
    counts = {status.replace("-", "_"): count for status, count in method.jobs.items()}
    counts |= _pick(method, "due succeeded_last_hour failed_last_hour")
    return {
        "method": method.name,
        **{name: count.value for name, count in counts.items()},
        "capped": [name for name, count in counts.items() if count.is_capped],
        "oldest_wait_seconds": method.oldest_wait,
        "median_run_seconds": method.run_time(0.5),
        "p95_run_seconds": method.run_time(0.95),
        "paused": method.is_paused,
        "processors": method.processors,
    }


def _pick(source: object, names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names.split()}


def _as_json(value: datetime | timedelta) -> str | float:
    return (
        value.total_seconds() if isinstance(value, timedelta) else instants.aware(value).isoformat()
    )
