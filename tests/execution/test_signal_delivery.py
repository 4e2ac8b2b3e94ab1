import pytest

from task_coordinator import Processor, schedule
from tests.support import wait_for_status
from tests.testapp.unruly import SIGNALS, entry, hearing


def heard(ledger, job):
    found = [entry for entry in ledger.entries(job=job) if entry.event in SIGNALS]
    return sorted((entry.event, entry.data["status"]) for entry in found)


@pytest.mark.parametrize("kind", ["", "async_"])
def test_each_start_and_timeout_is_announced_and_the_end_once(site, ledger, kind):
    site.configure(
        JOB_HANDLERS={
            "echo": entry(f"{kind}echo"),
            "atomic": entry(f"{kind}echo", atomic=True),
            "flaky": entry(f"{kind}fail", retries=1, backoff="0s"),
            "hung": entry(f"{kind}dawdle", retries=1, backoff="0s", timeout="200ms"),
        }
    )
    echo, atomic, flaky, hung = jobs = [
        schedule(method, {"n": 1}) for method in ("echo", "atomic", "flaky", "hung")
    ]

    with hearing(), Processor():
        for job in jobs:
            job.wait("30s")

    started = ("job_started", "running")
    for job in (echo, atomic):
        assert heard(ledger, job) == [("job_finished", "succeeded"), started]
        assert ledger.wait("job_finished", job).data["result"] == {"n": 1}
    assert heard(ledger, flaky) == [("job_finished", "failed"), started, started]
    assert heard(ledger, hung) == [
        ("job_finished", "timed-out"),
        started,
        started,
        ("job_timed_out", "ready"),
        ("job_timed_out", "timed-out"),
    ]


@pytest.mark.parametrize("kind", ["", "async_"])
@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
def test_receiver_that_raises_is_logged_and_changes_nothing(site, ledger, caplog, kind, error):
    site.configure(JOB_HANDLERS={"echo": entry(f"{kind}echo")})
    jobs = [schedule("echo"), schedule("echo")]

    with hearing(raising=error), Processor():
        assert [job.wait("30s").status for job in jobs] == ["succeeded"] * 2

    assert ledger.count("job_finished") == 2
    assert sum("signal receiver" in message for message in caplog.messages) == 4


@pytest.mark.slow
def test_job_that_dies_with_its_worker_is_announced_by_the_supervisor(site, ledger):
    site.configure(JOB_HANDLERS={"die": entry("die"), "where": entry("where")})
    job = schedule("die")

    site.burst("--processes", "1", env={"HEAR_SIGNALS": "1"})

    wait_for_status(job, "timed-out")
    assert heard(ledger, job) == [
        ("job_finished", "timed-out"),
        ("job_started", "running"),
        ("job_timed_out", "timed-out"),
    ]
