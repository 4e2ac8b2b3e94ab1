"""The flags that choose methods, replace workers and reload code."""

import signal
from collections import Counter
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command

from task_coordinator import schedule, schedule_many
from task_coordinator.models import Job
from tests.support import GROUP, SUPERVISOR, handler, is_alive, wait_for_status, wait_until


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("processes", 0, "not a whole number from 1"),
        ("processes", "many", "not a whole number"),
        ("concurrency", 2.5, "not a whole number"),
        ("max_jobs", -1, "not a whole number"),
        ("max_memory", 500, 'Write "500MB"'),
        ("shutdown_timeout", 25, 'Write "25s"'),
        ("health_file", "/no/such/place", "cannot write in /no/such"),
        ("health_file", ".", "is a directory"),
    ],
)
def test_bad_value_gets_one_message_as_a_keyword_and_as_a_flag(name, value, cause):
    flag = "--" + name.replace("_", "-")

    with pytest.raises(CommandError, match=f"^{flag}: .*{cause}"):
        call_command("runprocessor", **{name: value})
    with pytest.raises(CommandError, match=f"^{flag}: .*{cause}"):
        call_command("runprocessor", f"{flag}={value}")


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"method": 7}, "not a name"),
        ({"method": "ecco"}, 'Did you mean "echo"'),
        ({"method": []}, "no method to serve"),
        ({"exclude_method": "*"}, "no method to serve"),
        ({"database": "othr"}, 'Did you mean "other"'),
        ({"reload": True, "burst": True}, "not both"),
    ],
)
def test_choice_that_cannot_be_served_is_refused(keywords, cause):
    with pytest.raises(CommandError, match=cause):
        call_command("runprocessor", **keywords)


@pytest.mark.postgres
def test_call_command_takes_names_and_values_as_people_write_them(site):
    site.configure(JOB_HANDLERS=dict.fromkeys(["a", "b.1", "b.2", "c"], handler("echo")))
    for method in ("a", "b.1", "b.2", "c"):
        schedule(method)

    keywords = {"method": "a, b.*", "exclude_method": ["b.2"], "processes": " 1", "burst": True}
    keywords |= {"max_memory": "2 gb", "shutdown_timeout": timedelta(seconds=5)}
    script = f"""
        import datetime
        from django.core.management import call_command
        if __name__ == "__main__":
            call_command("runprocessor", **{keywords!r})
    """

    assert site.python(script).wait(60) == 0
    assert {job.method for job in Job.objects.filter(status="succeeded")} == {"a", "b.1"}


@pytest.mark.parametrize(
    ("retries", "slots"), [(0, "1"), pytest.param(3, "4", marks=pytest.mark.postgres)]
)
def test_max_jobs_replaces_a_worker_after_exactly_that_many(site, ledger, retries, slots):
    site.configure(JOB_HANDLERS={"echo": handler("echo", retries=retries)})
    schedule_many("echo", [{}] * 25)

    processor = site.burst("--processes", "1", "--concurrency", slots, "--max-jobs", "10")

    assert list(Counter(entry.pid for entry in ledger.entries("start")).values()) == [10, 10, 5]
    assert Job.objects.filter(status="succeeded", attempt=1).count() == 25
    assert "ERROR" not in processor.output


@pytest.mark.postgres
def test_max_memory_replaces_a_worker_only_once_its_jobs_have_ended(site, ledger):
    site.write_module("hoarder", "kept = []\ndef hoard(job): kept.append(b'x' * 300_000_000)")
    handlers = {"echo": handler("echo"), "hold": handler("hold")}
    site.configure(JOB_HANDLERS={**handlers, "hoard": handler("nothing")})
    own = {"JOB_HANDLERS": {**handlers, "hoard": "hoarder.hoard"}}
    site.start("--processes", "1", "--concurrency", "2", "--max-memory", "250MB", settings=own)
    schedule("echo").wait("30s")
    held = schedule("hold")
    first = ledger.wait("start", held).pid

    assert schedule("hoard").wait("30s").status == "succeeded"

    assert ledger.entries("start")[0].pid == first
    assert ledger.wait("start", schedule("echo")).pid != first
    ledger.open_gate()
    wait_for_status(held, "succeeded")
    wait_until(lambda: not is_alive(first))


@pytest.fixture
def reloading(site):
    """A processor whose method `answer` runs the module `edited`."""
    site.write_module("edited", "def answer(job): return 1")
    site.configure(JOB_HANDLERS={"answer": handler("echo"), "hold": handler("hold")})
    own = {"JOB_HANDLERS": {"answer": "edited.answer", "hold": handler("hold")}}
    return site.start("--reload", "--processes", "1", settings=own, wait=False)


@pytest.mark.slow
def test_reload_runs_new_code_once_the_running_job_has_ended(site, ledger, reloading):
    assert schedule("answer").wait("60s").result == 1
    held = schedule("hold")
    old_worker = ledger.wait("start", held).pid

    site.write_module("edited", "def answer(job): return 22")
    reloading.wait_for_output("Stopping once")
    ledger.open_gate()

    assert schedule("answer").wait("60s").result == 22
    assert held.wait("1s").status == "succeeded"
    assert not is_alive(old_worker)
    assert reloading.stop() == 0
    wait_until(lambda: not reloading.tree())


@pytest.mark.postgres
@pytest.mark.slow
def test_reload_outlives_code_that_does_not_import(site, reloading):
    schedule("answer").wait("60s")

    site.write_module("edited", "def answer(job) return")
    reloading.wait_for_output("It starts again when the code changes", 60)
    site.write_module("edited", "def answer(job): return 333")

    assert "SyntaxError" in reloading.output
    assert schedule("answer").wait("60s").result == 333


@pytest.mark.postgres
@pytest.mark.slow
def test_one_ctrl_c_lets_the_job_of_a_reloading_processor_finish(ledger, reloading):
    held = schedule("hold")
    ledger.wait("start", held, timeout=60)

    reloading.signal(signal.SIGINT, GROUP)
    reloading.wait_for_output("Stopping once")
    ledger.open_gate()

    assert (reloading.wait(), held.wait("1s").status) == (0, "succeeded")


@pytest.mark.postgres
@pytest.mark.slow
def test_killed_reloader_leaves_no_orphan(ledger, reloading):
    held = schedule("hold")
    ledger.wait("start", held, timeout=60)

    reloading.kill(SUPERVISOR)

    wait_until(lambda: not reloading.tree())
    wait_for_status(held, "timed-out")
