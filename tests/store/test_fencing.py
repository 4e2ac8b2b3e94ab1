"""Recording an outcome for a claim that is lost, or that is recorded already."""

from dataclasses import replace
from datetime import timedelta

import pytest
from django.utils import timezone

from task_coordinator.config import registry
from task_coordinator.execution import calling
from task_coordinator.models import Job
from task_coordinator.store.attempts import overruns, progress, recording, successes
from task_coordinator.store.attempts.claims import UNSTARTED, Claim, Outcome
from task_coordinator.values.payloads import Encoded
from tests.support import handler
from tests.support.factories import JobFactory
from tests.testapp.unruly import SIGNALS, hearing

ECHO = "tests.testapp.handlers.echo"
TIMED_OUT = Outcome("timed-out", error="Too slow")
OUTCOMES = {
    "success": Outcome("succeeded", Encoded("1")),
    "failure": Outcome("failed", error="Out of paper"),
    "back-off": Outcome("failed", error="Out of paper", delay=timedelta(seconds=5)),
    "timeout": TIMED_OUT,
    "cancel": Outcome("cancelled"),
    "snooze": Outcome("snoozed", delay=timedelta(seconds=5), params=Encoded('{"n": 2}')),
    "hand-back": UNSTARTED,
}
each_outcome = pytest.mark.parametrize("outcome", OUTCOMES.values(), ids=OUTCOMES)


@pytest.fixture(autouse=True)
def _handlers(db, settings):
    settings.JOB_HANDLERS = {"echo": handler("echo", handle_timeout=ECHO, handle_failure=ECHO)}


def claim_on(job, token, outcome):
    claim = Claim.on(Job.objects.get(pk=job.pk), token, registry.declared("echo"), 0)
    claim.outcome = outcome
    return claim


def everything(job):
    return list(Job.objects.order_by("id").values()), list(job.history.values())


@each_outcome
@pytest.mark.parametrize("successor", ["recovery", "another attempt"])
def test_late_outcome_of_a_lost_claim_changes_nothing(outcome, successor):
    job = JobFactory(status="running", claim=7)
    late = claim_on(job, 7, outcome)
    if successor == "recovery":
        recording.record("default", [claim_on(job, 7, TIMED_OUT)], revoke=True)
    else:
        Job.objects.filter(pk=job.pk).update(claim=8)
    before = everything(job)

    assert recording.record("default", [late]).lost == [late]
    assert successes.record("default", [claim_on(job, 7, OUTCOMES["success"])]).rows == 0
    progress.save("default", {(job.pk, 7): {"done": 1}})

    assert everything(job) == before


@each_outcome
def test_outcome_that_is_sent_twice_is_recorded_once(outcome):
    job = JobFactory(status="running", claim=7)
    claim = claim_on(job, 7, outcome)
    assert recording.record("default", [claim]).saved == [claim]
    before = everything(job)

    recording.record("default", [claim])

    assert everything(job) == before


def test_recovery_does_not_overwrite_an_outcome_that_came_first():
    job = JobFactory(status="running", claim=7)
    verdict = claim_on(job, 7, TIMED_OUT)
    recording.record("default", [claim_on(job, 7, OUTCOMES["success"])])

    assert recording.record("default", [verdict], revoke=True).lost == [verdict]

    assert list(Job.objects.values_list("status", flat=True)) == ["succeeded"]


def test_warning_of_an_overrun_waits_for_a_claim_that_starts(ledger):
    stuck = JobFactory(status="running", claim=7, serial_key="a")
    recording.record("default", [claim_on(stuck, 7, replace(TIMED_OUT, abandoned=True))])
    successor = JobFactory(status="running", claim=8, serial_key="a", started_at=timezone.now())
    never_started, started, next_one = (claim_on(successor, 8, UNSTARTED) for _ in range(3))
    overruns.detect("default", [never_started])

    with hearing():
        for claim in (started, next_one):
            overruns.detect("default", [claim])
            calling.run(claim, calling.Guard())

    events = [entry.event for entry in ledger.entries() if entry.event in SIGNALS]
    assert events == ["possible_overrun", "job_started", "job_started"]


@pytest.mark.parametrize("delay", [None, timedelta(hours=1)])
def test_abandoned_attempt_cannot_change_its_jobs_progress(delay):
    job = JobFactory(status="running", claim=7)
    abandoned = replace(TIMED_OUT, abandoned=True, delay=delay)
    recording.record("default", [claim_on(job, 7, abandoned)])
    before = everything(job)

    progress.save("default", {(job.pk, 7): {"done": 1}})

    assert everything(job) == before


@pytest.mark.parametrize("outcome", [TIMED_OUT, OUTCOMES["failure"]], ids=["timeout", "failure"])
def test_follow_up_has_its_jobs_priority(outcome):
    job = JobFactory(status="running", claim=7, priority=50)
    recording.record("default", [claim_on(job, 7, outcome)])
    assert job.follow_ups.get().priority == 50
