"""What each release stored opens whole in today's code, and migrating disturbs no processor."""

import compileall
import json
import os
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from django.db import connection

from task_coordinator.config.queues import BACKEND
from task_coordinator.values.statuses import Status
from tests.support import handler, wait_until
from tests.support.sites import IMPORT_ROOT

#: The released commit of each stored format.
RELEASES = {1: "0c3ebc3"}
CHECKOUT = Path(__file__).resolve().parents[2]
ECHO = "tests.testapp.handlers.echo"
SETTINGS = {
    "JOB_HANDLERS": {
        "echo": handler("echo", handle_timeout=ECHO),
        "fail": handler("fail", handle_failure=ECHO),
        "flaky": handler("fail", retries=1, backoff="1h"),
        "rated": handler("echo", rate_limit="5/h", concurrency=2),
        "hold": handler("hold"),
        "traffic": handler("echo"),
    },
    "JOB_SCHEDULES": {"declared": {"method": "traffic", "cron": "@yearly", "catch_up": "all"}},
    "TASKS": {"default": {"BACKEND": BACKEND}},
}
DUMP = """
import json
from django.db import connection

rows = {}
with connection.cursor() as cursor:
    for table in connection.introspection.table_names(cursor):
        if table.startswith("task_coordinator_"):
            cursor.execute(f"SELECT * FROM {table}")
            names = [column[0] for column in cursor.description]
            rows[table.rpartition("_")[2]] = [dict(zip(names, row)) for row in cursor.fetchall()]
print(json.dumps(rows, default=str))
"""


class Deployment:
    """One version of the app, on the database that is being upgraded."""

    def __init__(self, site, database, *package_directory):
        self._site = site
        path = [*package_directory, site.directory, IMPORT_ROOT]
        self._options = {
            "settings": SETTINGS | {"DATABASES": {"default": database}},
            "env": {"PYTHONPATH": os.pathsep.join(map(str, path))},
        }

    def start(self):
        return self._site.start("--processes", "1", "--concurrency", "2", **self._options)

    def spawn(self, *arguments):
        return self._site.spawn(*arguments, **self._options)

    def manage(self, *arguments):
        return succeeded(self.spawn(*arguments))

    def start_program(self, function):
        source = f"from tests.upgrade import program\nprogram.{function}()"
        return self._site.python(source, **self._options)

    def run_program(self, function):
        return succeeded(self.start_program(function))

    def dump(self):
        return json.loads(succeeded(self._site.python(DUMP, **self._options)).output)


def succeeded(process):
    assert process.wait(60) == 0, process.output
    return process


@pytest.fixture
def database(site, request, tmp_path):
    if connection.vendor == "sqlite":
        return site.database(NAME=str(tmp_path / "db.sqlite3"))
    request.getfixturevalue("postgres_server").create_database("upgraded")
    return site.database(NAME="upgraded")


@pytest.fixture(params=RELEASES.values())
def old(request, site, database, tmp_path):
    archive = ["git", "-C", CHECKOUT, "archive", request.param, "task_coordinator"]
    files = subprocess.run(archive, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x", "-C", tmp_path], input=files, check=True)
    compileall.compile_dir(tmp_path / "task_coordinator", quiet=1)
    deployment = Deployment(site, database, tmp_path)
    assert "0002" not in deployment.manage("migrate").output
    deployment.run_program("fill")
    return deployment


@pytest.fixture
def new(site, database):
    return Deployment(site, database)


def assert_kept(before, after):
    assert {job["status"] for job in before["job"]} == set(Status.values)
    for table in before.keys() - {"lease"}:
        for row in before[table]:
            assert any(row.items() <= kept.items() for kept in after[table]), (table, row)


@pytest.mark.sqlite
def test_stored_rows_open_whole_after_migrating(old, new, ledger):
    processor = old.start()
    ledger.wait("start", method="hold")
    processor.kill()
    before = old.dump()

    assert "0002" in new.manage("migrate").output

    assert_kept(before, new.dump())
    new.run_program("use_what_is_stored")
    new.manage("runprocessor", "--burst")
    new.run_program("finish_what_is_stored")


@pytest.mark.postgres
@pytest.mark.slow
def test_migrating_beside_an_old_processor_loses_and_repeats_nothing(old, new, ledger, postgres):
    processor = old.start()
    ledger.wait("start", method="hold")
    before = old.dump()
    traffic = old.start_program("keep_scheduling")
    ledger.wait("scheduled")

    with postgres.connect("upgraded") as reader, reader.transaction():
        # A migration that waited for this transaction would hold up every statement behind it.
        reader.execute("SELECT FROM task_coordinator_job")
        migration = new.spawn("migrate")
        migration.wait_for_output("Applying task_coordinator.0002")
        ledger.wait("scheduled", count=ledger.count("scheduled") + 10)
        assert migration.returncode is None
    succeeded(migration)

    assert_kept(before, new.dump())
    old.run_program("use_what_is_stored")
    new.run_program("use_what_is_stored")
    successor = new.start()
    ledger.wait("scheduled", count=ledger.count("scheduled") + 10)
    ledger.open_gate("enough")
    ledger.open_gate()
    succeeded(traffic)
    with postgres.connect("upgraded") as reader:
        of_traffic = "SELECT id FROM task_coordinator_job WHERE method = 'traffic'"
        unfinished = f"{of_traffic} AND (status <> 'succeeded' OR attempt <> 1)"
        wait_until(lambda: not reader.execute(unfinished).fetchone())
        added = sorted(pk for (pk,) in reader.execute(of_traffic))
    assert sorted(entry.job for entry in ledger.entries("start", method="traffic")) == added
    assert (processor.stop(), successor.stop()) == (0, 0)
    assert "ERROR" not in processor.output + successor.output
    new.run_program("finish_what_is_stored")


@pytest.mark.postgres
def test_migration_that_was_interrupted_can_be_repeated(new):
    new.manage("migrate", "task_coordinator", "0002")
    new.manage("migrate", "task_coordinator", "0001", "--fake")
    assert "0002" in new.manage("migrate", "task_coordinator").output


@pytest.mark.sqlite
def test_migration_that_is_interrupted_on_sqlite_leaves_the_tables_as_they_were(
    site, new, database
):
    new.manage("migrate", "task_coordinator", "0001")
    with closing(sqlite3.connect(database["NAME"])) as raw:
        raw.execute("CREATE TABLE tc_job_dedupe (in_the_way)")
        tables = raw.execute("SELECT sql FROM sqlite_master").fetchall()
        assert new.spawn("migrate", "task_coordinator").wait() != 0
        assert raw.execute("SELECT sql FROM sqlite_master").fetchall() == tables
