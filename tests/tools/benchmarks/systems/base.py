"""What a trial needs of a job queue."""

import importlib.util
import sys
import time
from dataclasses import dataclass

from django.core.management import call_command
from django.db import connection

from tests.support.waiting import wait_until

POLL = 0.002


def query(sql, params=None):
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return cursor.fetchall() if cursor.description else None


def manage(*arguments):
    return [sys.executable, "-m", "django", *map(str, arguments)]


def python(module):
    return [sys.executable, "-m", module]


def database_url():
    return "postgresql://{USER}@{HOST}:{PORT}/{NAME}".format(**connection.settings_dict)


@dataclass(frozen=True)
class System:
    """A job queue with its settings. Params are dicts whose "n" numbers the job from 0."""

    handler: str = "noop"
    processes: int = 2
    slots: int = 1

    name = ""  # for --only
    package = ""  # the module without which it is passed over
    storage = "postgresql"
    prepare_table = None
    table = ""
    unfinished = ""  # SQL conditions on the table
    succeeded = ""

    @property
    def label(self):
        return self.name if self.slots == 1 else f"{self.name}, {self.slots} slots"

    def is_installed(self):
        return importlib.util.find_spec(self.package) is not None

    def settings(self):
        """Django settings, as JSON values."""
        return {}

    def install(self):
        """Create the tables, in an empty database."""
        call_command("migrate", run_syncdb=True, verbosity=0)

    def commands(self):
        """The command line of each process to start."""
        return [python("tests.tools.benchmarks.systems")] * self.processes

    def serve(self):
        """Run one worker process, for a system that has no command for it."""
        raise NotImplementedError

    def add(self, params, delay=None):
        raise NotImplementedError

    def add_each(self, many):
        """Add jobs by one call and one commit each."""
        for params in many:
            self.add(params)

    def add_many(self, many):
        """Add jobs in the quickest way that the system offers."""
        self.add_each(many)

    def analyze(self):
        query(f"ANALYZE {self.table}")

    def count(self, condition="true"):
        return query(f"SELECT count(*) FROM {self.table} WHERE {condition}")[0][0]

    def stored(self):
        return self.count()

    def wait_finished(self):
        """Return the time of the first query that finds no unfinished job.

        One scan names the stragglers. They are then polled by key, which costs the same everywhere.
        """
        sql = f"SELECT id FROM {self.table} WHERE {self.unfinished}"
        asked = time.time()
        left = [key for (key,) in query(sql)]

        def none_left():
            nonlocal asked, left
            asked = time.time()
            marks = ", ".join(["%s"] * len(left))
            left = [key for (key,) in query(f"{sql} AND id IN ({marks})", left)]
            return not left

        if left:
            wait_until(none_left, 30, "the last jobs to be recorded", interval=POLL)
        return asked

    def ended_as_expected(self):
        return self.count(self.succeeded)
