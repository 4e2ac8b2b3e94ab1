"""Chooses the database, which must happen before Django loads its settings, and reports on it."""

import os
from importlib.util import find_spec

import pytest

IMPLIED_MARKERS = {"postgres_server": "postgres", "pgbouncer": "slow", "site": "processes"}
OTHER = {"postgres": "sqlite", "sqlite": "postgres"}
SHOWN_CHARACTERS = 20_000


def pytest_addoption(parser):
    parser.addoption(
        "--database", choices=list(OTHER), default="postgres", help="the database to test on"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    os.environ["TEST_DATABASE"] = early_config.known_args_namespace.database


def pytest_report_header(config):
    return f"task_coordinator: {find_spec('task_coordinator').submodule_search_locations[0]}"


def pytest_itemcollected(item):
    for fixture in IMPLIED_MARKERS.keys() & getattr(item, "fixturenames", ()):
        item.add_marker(IMPLIED_MARKERS[fixture])


def pytest_collection_modifyitems(config, items):
    database = config.getoption("database")
    config.hook.pytest_deselected(items=[item for item in items if not _runs_on(database, item)])
    items[:] = [item for item in items if _runs_on(database, item)]


def _runs_on(database, item):
    if item.get_closest_marker(OTHER[database]):
        return False
    is_marked = item.get_closest_marker("django_db") or item.get_closest_marker(database)
    uses_database = is_marked or {"db", "transactional_db"} & set(item.fixturenames)
    return uses_database or database == "postgres"  # A test that needs neither runs once.


def pytest_terminal_summary(terminalreporter, config):
    # xdist does not pass on the count of deselected tests.
    database = config.getoption("database")
    terminalreporter.line(f"Ran on {database}; tests marked `{OTHER[database]}` were deselected.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and (site := (getattr(item, "funcargs", None) or {}).get("site")):
        for process in site.processes:
            title = f"{process}, exit code {process.returncode}"
            report.sections.append((title, process.output[-SHOWN_CHARACTERS:]))
    # xdist sends reports as UTF-8, and a captured log may hold a lone surrogate.
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report
