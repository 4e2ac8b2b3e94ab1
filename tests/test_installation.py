"""The app, installed as a user would into a new environment, works in a stock project."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[1]
SETTINGS = """
INSTALLED_APPS += ["task_coordinator"]
ALLOWED_HOSTS = ["testserver"]
JOB_HANDLERS = {"greet": "shop.jobs.greet"}
TASKS = {"default": {"BACKEND": "task_coordinator.backend.TaskBackend"}}
"""
JOBS = """
try:
    from django.tasks import task
except ImportError:
    from django_tasks import task

def greet(job):
    return f"Hello, {job.params['name']}"

@task
def add(a, b):
    return a + b
"""
SCHEDULE = """
from shop.jobs import add
from task_coordinator import schedule
schedule("greet", {"name": "Ada"})
add.enqueue(1, 2)
"""
INSPECT = """
import re
from django.contrib.auth.models import User
from django.contrib.staticfiles import finders
from django.test import Client
from task_coordinator.models import Job

assert [job.result for job in Job.objects.order_by("id")] == ["Hello, Ada", 3]
client = Client()
client.force_login(User.objects.create_superuser("admin"))
for page in ("job/", "job/1/change/", "intervallock/"):
    response = client.get(f"/admin/task_coordinator/{page}", follow=True)
    assert response.status_code == 200, page
    for name in re.findall(r'"/static/([^"]+[.]\\w+)"', response.text):
        assert finders.find(name), name
"""

pytestmark = [pytest.mark.slow, pytest.mark.sqlite, pytest.mark.timeout(600)]


def run(*command, cwd):
    hidden = ("DJANGO_SETTINGS_MODULE", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def files_of(package):
    paths = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package) for path in paths}


@pytest.fixture
def source(tmp_path):
    """What is in the work tree, committed or not, as a repository of its own."""
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT / "task_coordinator", source / "task_coordinator")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Release"]):
        run(*git, *arguments, cwd=source)
    return source


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_installed_app_runs_a_job_and_a_task_and_serves_its_admin(tmp_path, source, kind):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python, project = tmp_path / "venv/bin/python", tmp_path / "shop"
    # Older versions of pip refuse a named requirement whose URL has no host.
    location = "git+" + source.as_uri().replace("//", "//localhost", 1)
    if kind == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path)
        location = next(tmp_path.glob("*.whl")).as_uri()
    requirement = f"django-task-coordinator[tasks] @ {location}"
    run(python, "-m", "pip", "install", "--no-compile", requirement, cwd=tmp_path)
    [installed] = tmp_path.glob("venv/lib/*/site-packages/task_coordinator")
    assert files_of(installed) == files_of(source / "task_coordinator")

    run(python, "-m", "django", "startproject", "shop", cwd=tmp_path)
    with (project / "shop/settings.py").open("a") as settings:
        settings.write(SETTINGS)
    (project / "shop/jobs.py").write_text(JOBS)

    for arguments in (
        ["migrate"],
        ["shell", "--command", SCHEDULE],
        ["runprocessor", "--burst"],
        ["shell", "--command", INSPECT],
    ):
        run(python, "manage.py", *arguments, cwd=project)
