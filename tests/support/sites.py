"""A Django site on the test database, whose management commands run as real processes."""

import contextlib
import copy
import itertools
import os
import pickle
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from django.db import connections

from .processes import Process

# Not resolved: tox links tests/ into a directory from which only the built wheel can be imported.
IMPORT_ROOT = Path(__file__).parents[2]

MANAGE = """
from django.core.management import execute_from_command_line

if __name__ == "__main__":
    execute_from_command_line()
"""
SETTINGS = """
import pickle

from tests.settings import *

# Without the admin, a process starts a fifth sooner.
INSTALLED_APPS, MIDDLEWARE, ROOT_URLCONF = ["task_coordinator", "tests.testapp"], [], None
globals().update(pickle.loads({!r}))
"""


def handler(name, **options):
    """An entry of JOB_HANDLERS for a function of tests/testapp/handlers.py."""
    return {"handle": f"tests.testapp.handlers.{name}", **options}


def concurrently(*functions):
    """Release the functions at once, each on its own thread and connection; return the results."""
    barrier = threading.Barrier(len(functions))

    def call(function):
        barrier.wait()
        try:
            return function()
        finally:
            connections.close_all()

    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(call, functions))


class Site(contextlib.ExitStack):
    """Leaving it kills whatever it started. `overrides` is pytest-django's `settings` fixture."""

    def __init__(self, directory, overrides):
        super().__init__()
        self.directory = directory
        self.processes = []
        self._overrides = overrides
        self._settings = {}
        self._numbers = itertools.count(1)
        self.write_module("manage", MANAGE)

    def configure(self, **settings):
        """Replace settings, in this process and in every process started from now on."""
        self._settings.update(settings)
        for name, value in settings.items():
            # Django cannot swap DATABASES in a running process.
            if name != "DATABASES":
                setattr(self._overrides, name, value)

    def database(self, alias="default", *, via=None, **changes):
        """An entry for a child's DATABASES: `site.database(OPTIONS={"pool": True})`."""
        entry = {**copy.deepcopy(connections[alias].settings_dict), **changes}
        return {**entry, "HOST": via.host, "PORT": via.port} if via else entry

    def write_module(self, name, source):
        path = self.directory / f"{name}.py"
        path.write_text(textwrap.dedent(source))
        return path

    def start(self, *flags, wait=True, **options):
        """Start `runprocessor`. With `wait`, return only once it is serving."""
        __tracebackhide__ = True
        process = self.spawn("runprocessor", *flags, **options)
        if wait:
            process.wait_for(process.is_serving, 60, f"the workers of {process}")
        return process

    def burst(self, *flags, timeout=60, **options):
        """Run the due jobs in a real processor, which must exit 0."""
        __tracebackhide__ = True
        process = self.manage("runprocessor", "--burst", *flags, timeout=timeout, **options)
        assert process.returncode == 0, process.output
        return process

    def manage(self, *arguments, timeout=60, **options):
        """Run a management command to its end; see its `returncode` and `output`."""
        __tracebackhide__ = True
        process = self.spawn(*arguments, **options)
        process.wait(timeout)
        return process

    def spawn(self, *arguments, **options):
        """Start a management command in the background."""
        return self._launch(["manage.py", *arguments], **options)

    def python(self, source, **options):
        """Start a script in the background, with Django set up."""
        source = f"import django\ndjango.setup()\n{textwrap.dedent(source)}"
        return self._launch([self.write_module(f"script_{next(self._numbers)}", source)], **options)

    def _launch(self, arguments, *, via=None, settings=None, env=None):
        """`via` is a proxy or a pooler; `settings` and `env` are for this process alone."""
        number = next(self._numbers)
        databases = {alias: self.database(alias, via=via) for alias in connections}
        settings = {"DATABASES": databases, **self._settings, **(settings or {})}
        module = self.write_module(f"settings_{number}", SETTINGS.format(pickle.dumps(settings)))
        environment = {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": module.stem,
            "PYTHONPATH": os.pathsep.join([str(self.directory), str(IMPORT_ROOT)]),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONWARNINGS": "error,ignore::ResourceWarning",
            **(env or {}),
        }
        log = self.directory / f"process_{number}.log"
        process = Process([sys.executable, *arguments], log, cwd=self.directory, env=environment)
        self.processes.append(self.enter_context(process))
        return process
