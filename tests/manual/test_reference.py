"""The manual keeps up with the code."""

import inspect
import re

import pytest
from django.core.management import BaseCommand, get_commands, load_command_class

import task_coordinator
from task_coordinator import checks, exceptions, signals
from task_coordinator.config import conf, definitions, registry
from task_coordinator.config.options import Code
from task_coordinator.models import IntervalLock, Job
from task_coordinator.scheduler import JobOptions

from .reader import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
COMMANDS = [name for name, app in get_commands().items() if app == "task_coordinator"]


def listed(heading):
    """The names in the first column of the tables under a heading of the reference."""
    text = (CHECKOUT / "docs/reference.md").read_text()
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", text, re.M | re.S)[1]
    cells = re.findall(r"^\| (`.*?) \|", section, re.M)
    return {name for cell in cells for name in re.findall(r"`([\w.-]+)[^`]*`", cell)}


def flags(command):
    return set(command.create_parser("manage.py", "")._option_string_actions)


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    ("heading", "names"),
    {
        "JOB_HANDLERS": registry.PARSERS,
        "JOB_SCHEDULES": definitions.PARSERS,
        "TASK_COORDINATOR": conf.PARSERS,
        "Scheduling": set(task_coordinator.__all__) - {"Processor"},
        "Keywords": {"run_at", *JobOptions.__annotations__},
        "Signals": signals.__all__,
        "Exceptions": re.findall(r"^class (\w+)", inspect.getsource(exceptions), re.M),
    }.items(),
)
def test_reference_lists_exactly_what_exists(heading, names):
    assert listed(heading) == set(names)


@pytest.mark.parametrize("name", COMMANDS)
def test_reference_lists_every_flag(name):
    command = load_command_class("task_coordinator", name)
    assert listed(name) == flags(command) - flags(BaseCommand())


def test_reference_lists_every_system_check():
    sources = (CHECKOUT / "task_coordinator").rglob("*.py")
    literal = {i for path in sources for i in re.findall(r'id="([\w.]+)"', path.read_text())}
    assert listed("System checks") == {f"{checks.TAG}.E{code:03}" for code in Code} | literal


@pytest.mark.parametrize("owner", [Job, IntervalLock, task_coordinator.Processor])
def test_attributes_in_the_reference_exist(owner):
    assert listed(owner.__name__) - {owner.__name__} <= set(dir(owner))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
