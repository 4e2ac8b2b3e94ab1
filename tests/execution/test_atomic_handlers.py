import os
import random
import signal
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest

from task_coordinator import Processor, schedule, schedule_many
from task_coordinator.config import registry
from task_coordinator.models import Job
from task_coordinator.store.attempts import recording
from task_coordinator.store.attempts.claims import Claim, Outcome
from task_coordinator.values.statuses import UNFINISHED
from tests.support import wait_for_status, wait_until
from tests.testapp.control import entry
from tests.testapp.models import Note


@pytest.fixture
def serve(site):
    def start(name, **options):
        handlers = {"atomic": entry(name, atomic=True, **options), "unserved": entry("write")}
        site.configure(JOB_HANDLERS=handlers)
        site.callback(Processor(["atomic"], concurrency=2).start().stop, "0s")

    return start


def writes():
    return Note.objects.count(), Job.objects.filter(method="unserved").count()


both_kinds = pytest.mark.parametrize("name", ["write", "async_write"])


@both_kinds
def test_writes_commit_with_the_success_and_with_no_other_outcome(serve, name):
    serve(name)
    failing = schedule_many("atomic", [{"end": "raise"}, {"end": "report"}])
    snoozing, good = schedule_many("atomic", [{"end": "snooze"}, {}])
    for job in failing:
        wait_for_status(job, "failed")
    wait_for_status(snoozing, "scheduled")
    assert good.wait("30s").result == {"written": True}
    assert good.progress == {"done": 1, "total": 2, "message": ""}
    assert Note.objects.get().job_id == good.pk
    wait_for_status(Job.objects.get(method="unserved"), "ready")


@pytest.mark.postgres
@both_kinds
def test_progress_shows_while_the_writes_do_not(serve, ledger, name):
    serve(name)
    job = schedule("atomic", {"gate": "gate"})
    wait_until(lambda: Job.objects.get(pk=job.pk).progress)
    assert writes() == (0, 0)
    ledger.open_gate()
    assert (job.wait("30s").status, writes()) == ("succeeded", (1, 1))


@pytest.mark.postgres
@both_kinds
def test_lost_claim_rolls_the_writes_back(serve, ledger, name):
    serve(name)
    job = schedule("atomic", {"gate": "gate"})
    ledger.wait("wrote", job)
    job.refresh_from_db()
    recovered = Claim.on(job, job.claim, registry.known()["atomic"], 0)
    recovered.outcome = Outcome("timed-out")
    wait_until(lambda: recording.record("default", [recovered], revoke=True).saved)
    ledger.open_gate()
    ledger.wait("end", job)
    job.delete()  # It waits for the handler's transaction, which has a dependant of the job.
    assert writes() == (0, 0)


@both_kinds
def test_timeout_rolls_the_writes_back(serve, ledger, name):
    serve(name, timeout="1s")
    job = schedule("atomic", {"gate": "never"})
    assert job.wait("30s").status == "timed-out"
    assert (ledger.count("wrote"), writes()) == (1, (0, 0))


@pytest.mark.parametrize(
    ("name", "status", "notes"),
    [
        ("swallow_database_error", "failed", 0),
        ("fail_at_commit", "failed", 0),
        ("fail_after_commit", "succeeded", 1),
    ],
)
def test_status_follows_the_commit(serve, name, status, notes):
    serve(name)
    assert (schedule("atomic").wait("30s").status, Note.objects.count()) == (status, notes)


@pytest.mark.parametrize("kills", [3, pytest.param(25, marks=pytest.mark.slow)])
@pytest.mark.timeout(300)
def test_balances_are_exact_though_workers_are_killed_at_random(site, ledger, kills):
    site.configure(JOB_HANDLERS={"pay": entry("transfer", atomic=True, retries=100, backoff="0s")})
    chance = random.Random(kills)
    accounts = [Note.objects.create(job_id=0).pk for _ in range(8)]
    expected = Counter(dict.fromkeys(accounts, 0))
    site.start("--processes", "2", "--concurrency", "2")
    for _ in range(kills):
        transfers = []
        for _ in range(20):
            (source, target), amount = chance.sample(accounts, 2), chance.randrange(1, 1000)
            transfers.append({"from": source, "to": target, "amount": amount})
            expected.update({source: -amount, target: amount})
        victim = chance.choice(schedule_many("pay", transfers)[:10])
        [start, *_] = wait_until(partial(ledger.entries, "start", victim), 60, interval=0.001)
        with suppress(ProcessLookupError):
            os.kill(start.pid, signal.SIGKILL)
    wait_until(lambda: not Job.objects.filter(status__in=UNFINISHED).exists(), 120)
    assert set(Job.objects.values_list("status", flat=True)) == {"succeeded"}
    assert Job.objects.filter(attempt__gt=1).exists()
    assert dict(Note.objects.values_list("pk", "job_id")) == expected
