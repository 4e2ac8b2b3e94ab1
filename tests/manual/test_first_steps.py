"""The README and the tutorial, and a new user's mistakes, in a stock `startproject`."""

import uuid

import pytest
from django.db import connection

from .reader import Reader

pytestmark = pytest.mark.slow

START = "django-admin startproject mysite ."


@pytest.fixture
def reader(request, tmp_path):
    database = None
    if connection.vendor == "postgresql":
        server, name = request.getfixturevalue("postgres_server"), f"site_{uuid.uuid4().hex}"
        server.create_database(name)
        kept = {key: connection.settings_dict[key] for key in ("ENGINE", "USER", "HOST")}
        database = {**kept, "NAME": name, "PORT": server.port}
    with Reader(tmp_path, database) as reader:
        yield reader


def test_readme_leads_to_a_finished_job(reader):
    reader.type(START)
    reader.follow("README.md")
    reader.processor.wait_for_output("greet #1 succeeded")


@pytest.mark.timeout(300)
def test_tutorial_works_word_for_word(reader):
    reader.follow("docs/tutorial.md")
    assert reader.processor.stop() == 0


@pytest.mark.slow
def test_each_mistake_of_a_new_user_is_told_its_cause_and_cure(reader):
    def refusal(*arguments):
        process = reader.start("python", "manage.py", *arguments)
        assert process.wait(60) == 1
        return process.output

    def in_shell(code):
        return refusal("shell", "-c", f"from task_coordinator import schedule; {code}")

    def configure(text):
        reader.append("mysite/settings.py", text)

    reader.type(START)
    reader.append("mysite/jobs.py", "def greet(job): pass")
    configure('INSTALLED_APPS += ["task_coordinator"]')
    assert "Declare one in the JOB_HANDLERS setting" in refusal("runprocessor")

    configure('JOB_HANDLERS = {"greet": {"handle": "mysite.job.greet", "retry": 1, "timeout": 30}}')
    output = refusal("runprocessor")
    assert 'cannot import "mysite.job.greet"' in output
    assert 'unknown option "retry". Did you mean "retries"?' in output
    assert '30 has no unit. Write "30s" for seconds' in output
    assert "Traceback" not in output

    configure('JOB_HANDLERS = {"greet": "mysite.jobs.greet"}')
    [line] = refusal("runprocessor").splitlines()
    assert line.endswith("Run: manage.py migrate")
    assert in_shell("schedule('greet')").strip().endswith("Run: manage.py migrate")

    reader.type("python manage.py migrate")
    assert 'Did you mean "greet"?' in refusal("runprocessor", "--method", "gret")
    assert 'Did you mean "greet"?' in in_shell("schedule('Greet')")
    assert "Pass its primary key" in in_shell("schedule('greet', {'user': User()})")
    assert "data goes in params" in in_shell("schedule('greet', name='Ada')")
    assert "Is `manage.py runprocessor` running?" in in_shell("schedule('greet').wait('0s')")
    assert "runprocessor" in refusal("jobstatus", "--check")
