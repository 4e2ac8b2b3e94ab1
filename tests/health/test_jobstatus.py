import json
import re
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from task_coordinator import Scheduler, every
from tests.support.factories import JobFactory

from .rows import ago, ended, many, processor

pytestmark = pytest.mark.django_db


def jobstatus(*arguments, **options):
    call_command("jobstatus", *arguments, stdout=(out := StringIO()), **options)
    return out.getvalue()


def test_text_has_methods_processors_and_schedules():
    many(3, run_at=ago(seconds=90))
    JobFactory(status="running", processor=processor("echo"))
    every("digest", "echo", interval="1h").pause()
    output = re.sub(" +", " ", jobstatus("--check"))
    assert output.startswith("No problems.")
    assert re.search(r"\necho 3 1min \d+s 1 0 0 0 0 0\n", output)
    assert re.search(r"process \d+ 1 of 2 \S+ ago", output)
    assert "digest Every 1h paused - 0" in output


def test_json_has_the_same_and_says_what_is_capped():
    many(2, run_at=ago(seconds=90)), ended("timed-out", ago(minutes=1))
    every("digest", "echo", {"token": "s3cret"}, interval="1h")
    output = jobstatus("--json")
    assert "s3cret" not in output
    status = json.loads(output)
    assert (status["healthy"], status["problems"][0]["kind"]) == (False, "unserved")
    [method], [schedule] = status["methods"], status["schedules"]
    assert (method["ready"], method["timed_out"], method["capped"]) == (2, 1, [])
    assert 90 <= method["oldest_wait_seconds"] < 150
    assert (schedule["name"], schedule["rule"]) == ("digest", "Every 1h")


def test_check_follows_max_wait():
    processor("echo")
    JobFactory(run_at=ago(minutes=2))
    assert "has waited" in jobstatus("--max-wait", "1 Minute")
    with pytest.raises(CommandError, match="Found 1 problem"):
        jobstatus(check=True, max_wait="1min")
    with pytest.raises(CommandError, match="has no unit") as refusal:
        jobstatus("--max-wait", "60")
    assert refusal.value.returncode == 2


def test_stored_name_cannot_drive_the_terminal():
    JobFactory(method="a\x1b[2J\nb")
    assert "\x1b" not in jobstatus()


@pytest.mark.django_db(databases=["default", "other"])
def test_database_can_be_chosen():
    Scheduler("other").schedule("echo")
    assert "No problems" in jobstatus()
    assert "No live processor serves" in jobstatus("--database", "other")


def test_check_exits_1_on_a_site_without_the_admin(site):
    site.configure(JOB_HANDLERS={"echo": "tests.testapp.handlers.nothing"})
    bare = {"INSTALLED_APPS": ["task_coordinator", "tests.testapp"], "ROOT_URLCONF": None}
    JobFactory()
    process = site.manage("jobstatus", "--check", settings=bare | {"MIDDLEWARE": []})
    assert process.returncode == 1
    assert 'Problem: No live processor serves "echo"' in process.output
