"""System checks: every mistake in the settings, found by the parsers that the app itself uses."""

from collections.abc import Callable, Iterator
from difflib import get_close_matches
from functools import partial
from typing import Any

from django.conf import settings
from django.core import checks
from django.db import connections, router

from task_coordinator.config import definitions, registry
from task_coordinator.config.conf import conf
from task_coordinator.config.options import Code, Misconfigured, Mistake
from task_coordinator.db import database
from task_coordinator.models import Job

TAG = "task_coordinator"
SETTINGS = ("JOB_HANDLERS", "JOB_SCHEDULES", "TASK_COORDINATOR")


@checks.register(TAG)
def check_settings(**_: Any) -> list[checks.CheckMessage]:
    mistakes = [*_mistakes_of(conf), *database_mistakes(router.db_for_write(Job))]
    for setting in (registry, definitions):
        unreadable = _mistakes_of(setting.entries)
        mistakes += unreadable
        for name in () if unreadable else setting.entries():
            mistakes += _mistakes_of(partial(setting.parse_entry, name))
    return [
        checks.Error(str(mistake), id=f"task_coordinator.E{mistake.code:03}")
        for mistake in dict.fromkeys(mistakes)
    ]


@checks.register(TAG)
def check_setting_names(**_: Any) -> list[checks.CheckMessage]:
    """Only a warning, as the name may be another app's."""
    return [
        checks.Warning(
            f'{written} is not a setting of this app. Did you mean "{name}"?',
            id="task_coordinator.W001",
        )
        for name in SETTINGS
        if not hasattr(settings, name)
        for written in get_close_matches(name, dir(settings), cutoff=0.9)
    ]


def database_mistakes(alias: str) -> Iterator[Mistake]:
    connection = connections[alias]
    if not database(alias).is_supported:
        yield Mistake(
            Code.UNSUPPORTED_DATABASE,
            f'DATABASES["{alias}"]',
            f"jobs cannot be kept in this {connection.display_name} database. Use PostgreSQL"
            " through psycopg 3, or SQLite 3.35 or later for development.",
        )


def _mistakes_of(parse: Callable[[], object]) -> tuple[Mistake, ...]:
    try:
        parse()
    except Misconfigured as error:
        return error.mistakes
    return ()
