"""What keeps a processor from starting is told in one line, with no traceback or restart loop."""

import socket

import pytest

from task_coordinator import schedule
from tests.support import WORKERS, wait_for_status

ONE = ("--processes", "1")
slow = pytest.mark.slow


def refusal(process):
    assert process.wait(60) == 1
    assert "Traceback" not in process.output
    return process.output.strip()


def test_unmigrated_database_names_the_command_to_run(site, tmp_path):
    empty = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "empty.sqlite3")}
    databases = {"default": site.database(), "other": empty}

    process = site.spawn("runprocessor", "--database", "other", settings={"DATABASES": databases})

    [line] = refusal(process).splitlines()
    assert line.endswith("Run: manage.py migrate --database other")


@pytest.mark.postgres
@pytest.mark.parametrize(
    "server", ["refusing", pytest.param("silent", marks=slow), pytest.param("pooled", marks=slow)]
)
def test_unreachable_database_is_named_with_the_cause(site, server):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if server == "silent":
            port.listen()
        options = {"pool": True} if server == "pooled" else {}
        database = site.database(PORT=port.getsockname()[1], OPTIONS=options)

        process = site.spawn("runprocessor", settings={"DATABASES": {"default": database}})

        [line] = refusal(process).splitlines()
    assert 'Cannot reach the database "default". Start it, or correct DATABASES.' in line
    assert ("timeout" if server == "silent" else "refused") in line


@pytest.mark.parametrize("flags", [[], pytest.param(["--skip-checks"], marks=slow)])
def test_handler_that_cannot_be_imported_is_named(site, flags):
    site.write_module("shop", "import a_library_that_is_not_installed")

    process = site.spawn("runprocessor", *flags, settings={"JOB_HANDLERS": {"pay": "shop.pay"}})

    [line] = [line for line in refusal(process).splitlines() if "shop.pay" in line]
    assert "a_library_that_is_not_installed" in line
    assert line.endswith("Correct the path or the module.")


@slow
def test_glob_that_matches_nothing_is_refused(site):
    [line] = refusal(site.spawn("runprocessor", "--method", "mail.*")).splitlines()

    assert '"mail.*" is not a method in JOB_HANDLERS' in line


@slow
def test_handler_that_a_deploy_has_broken_ends_the_processor(site):
    site.write_module("shop", "def pay(job): pass")
    handlers = {"echo": "shop.pay"}
    processor = site.start(*ONE, settings={"JOB_HANDLERS": handlers})
    wait_for_status(schedule("echo"), "succeeded")

    site.write_module("shop", "def pay(job")
    processor.kill(WORKERS)

    assert 'cannot import "shop.pay"' in refusal(processor)


@slow
@pytest.mark.parametrize("death", ["os.kill(os.getpid(), 9)", "os._exit(0)"])
def test_workers_that_die_as_they_start_are_not_replaced_for_ever(site, death):
    source = f"""
        import multiprocessing, os

        if multiprocessing.parent_process():
            {death}

        def pay(job):
            pass
        """
    site.write_module("shop", source)

    process = site.spawn("runprocessor", *ONE, settings={"JOB_HANDLERS": {"pay": "shop.pay"}})

    assert "A worker could not start" in refusal(process)
