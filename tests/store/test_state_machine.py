"""Drives every transition in random order, and checks the guarantees after each step."""

import os
import secrets
from collections import Counter, defaultdict
from datetime import timedelta

import hypothesis
import pytest
from django.db import transaction
from hypothesis import Phase
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from task_coordinator import Scheduler, schedule, schedule_many
from task_coordinator.config import registry
from task_coordinator.exceptions import InvalidTransition
from task_coordinator.execution import outcomes
from task_coordinator.models import Job
from task_coordinator.store.attempts import recording, running
from task_coordinator.store.attempts.claims import Outcome
from task_coordinator.store.waiting import promoter
from task_coordinator.values.statuses import FINAL, UNFINISHED, UNSUCCESSFUL, WAITING
from tests.support import batches, handler

from .driver import ALLOWED, DB, Driver

HOUR = timedelta(hours=1)
BATCH = 2
HANDLERS = {
    "once": handler("echo", handle_timeout="tests.testapp.handlers.echo"),
    "retried": handler("echo", retries=1, backoff=HOUR, concurrency=2),
    "rated": handler("echo", retries=2, backoff=timedelta(0), rate_limit="2/h"),
}
METHODS = st.sampled_from([*HANDLERS])
PICK = st.integers(0, 50)
NEW_JOB = st.fixed_dictionaries(
    {"method": METHODS, "serial_key": st.sampled_from(["a", None, "b"])},
    optional={
        "delay": st.sampled_from([timedelta(0), HOUR]),
        "expires": st.sampled_from([None, 2 * HOUR]),
        "priority": st.integers(0, 1),
        "key": st.sampled_from(["idempotency_key", "dedupe_key"]),
        "parents": st.lists(st.tuples(PICK, st.booleans()), min_size=1, max_size=2),
    },
)


def pick(things, index):
    return list(things)[index % len(things)]


class Queue(RuleBasedStateMachine):
    """`rows` is the table after the last step. All else is what the test itself has seen happen."""

    def __init__(self):
        super().__init__()
        self.driver = Driver()
        self.driver.enter_context(transaction.atomic())
        self.driver.callback(transaction.set_rollback, True)
        self.rows, self.claims, self.zombies = {}, [], []
        self.parents, self.keys = defaultdict(dict), {}
        self.starts, self.extra_starts, self.timeouts = Counter(), Counter(), Counter()
        self.follow_ups, self.succeeded, self.ended, self.paused = set(), set(), set(), set()
        self.touched, self.turns, self.rated = set(), {}, []

    @initialize(jobs=st.lists(NEW_JOB, min_size=3, max_size=6))
    def fill(self, jobs):
        for job in jobs:
            self.add(job)
            self.guarantees_hold()
        self.claim(most=1)

    @rule(job=NEW_JOB)
    def add(self, job):
        job = dict(job)
        wanted, key = job.pop("parents", []), job.pop("key", None)
        may_wait = self.rows and key != "dedupe_key"
        parents = {pick(self.rows, n): must for n, must in wanted if may_wait}
        after = [pk for pk in parents if parents[pk]]
        keys = {key: "k"} if key else {}
        added = schedule(**job, **keys, after=after, after_finished=parents.keys() - after)
        twin = self.rows.get(self.keys.get((job["method"], key)))
        if twin and key == "dedupe_key" and self.has_expired(twin):
            twin = None
        assert (added.pk == twin.pk) if twin else (added.pk not in self.rows)
        if not twin:
            self.parents[added.pk] = parents
        if key:
            self.keys[job["method"], key] = added.pk

    @precondition(lambda self: self.rows)
    @rule(index=PICK, method=METHODS, must=st.booleans(), key=st.sampled_from([None, "a"]))
    def fan_out(self, index, method, must, key):
        parent = pick(self.rows, index)
        need = {"after" if must else "after_finished": parent}
        for job in schedule_many(method, [{}] * (BATCH + 1), serial_key=key, **need):
            self.parents[job.pk] = {parent: must}

    @rule()
    def settle(self):
        self.driver.promote()
        assert promoter.look(DB).seconds_until_work > 0

    @rule(most=st.integers(1, 3), promotes=st.sampled_from([True, True, False]))
    def claim(self, most=3, promotes=True):
        if promotes:
            self.driver.promote()
            self.guarantees_hold()
        for method in registry.known():
            for claim in self.driver.request(method, most).claims:
                self.check_start(claim)
                self.claims.append(claim)

    def check_start(self, claim):
        row, started_at = self.rows[claim.id], claim.job.started_at
        assert row.run_at <= started_at < (row.expires_at or started_at + HOUR)
        assert row.method not in self.paused
        self.starts[row.pk] += 1
        assert self.starts[row.pk] <= 1 + claim.handler.retries + self.extra_starts[row.pk]
        for parent, must_succeed in self.parents[row.pk].items():
            assert parent in self.succeeded if must_succeed else self.has_ever_ended(parent)
        if row.serial_key:
            assert self.turns.setdefault(row.serial_key, row.pk) == row.pk
        if row.method == "rated":
            self.rated.append(started_at)
            assert sum(at > started_at - HOUR for at in self.rated) <= 2

    @precondition(lambda self: self.claims)
    @rule(index=PICK, kind=st.sampled_from(["succeeded", *UNSUCCESSFUL, "snoozed", "unstarted"]))
    def end(self, index=0, kind="succeeded"):
        claim = self.claims.pop(index % len(self.claims))
        outcomes.conclude(claim, Outcome(kind, delay=HOUR if kind == "snoozed" else None))
        self.extra_starts[claim.id] += kind in ("snoozed", "unstarted")
        if kind == "unstarted" and self.turns.get(claim.job.serial_key) == claim.id:
            del self.turns[claim.job.serial_key]
        assert recording.record(DB, [claim]).saved == [claim]
        self.zombies.append(claim)

    @precondition(lambda self: self.claims)
    @rule()
    def crash(self):
        processor, recovered = self.driver.claimant.processor, 0
        while found := running.held_by(DB, registry.known(), processor, [1]):
            for claim in found:
                outcomes.conclude(claim, Outcome("timed-out"))
            assert recording.record(DB, found, revoke=True).saved == found
            recovered += len(found)
        assert recovered == len(self.claims)
        self.zombies, self.claims = self.zombies + self.claims, []

    @precondition(lambda self: self.zombies)
    @rule(index=PICK, kind=st.sampled_from(["succeeded", "failed", "snoozed"]))
    def report_late(self, index, kind):
        before = list(Job.objects.order_by("id").values())
        self.driver.end([pick(self.zombies, index)], kind)
        assert list(Job.objects.order_by("id").values()) == before

    @precondition(lambda self: self.rows)
    @rule(index=PICK, action=st.sampled_from([*ALLOWED]), prefers_allowed=st.booleans())
    def control(self, index, action, prefers_allowed):
        allowed = [row for row in self.rows.values() if row.status in ALLOWED[action]]
        row = pick(allowed if allowed and prefers_allowed else self.rows.values(), index)
        arguments = [self.driver.now() + index % 2 * HOUR] if action == "reschedule" else []
        call = getattr(Job.objects.get(pk=row.pk), action)
        if row not in allowed:
            with pytest.raises(InvalidTransition):
                call(*arguments)
            return
        call(*arguments)
        self.extra_starts[row.pk] += action == "retry"
        self.touched.add(row.pk)

    @rule()
    def promote_once(self):
        self.driver.promote_once()

    @rule(hours=st.sampled_from([1, 3]))
    def pass_time(self, hours):
        self.driver.skip(hours=hours)

    @rule(method=METHODS)
    def pause_or_resume(self, method):
        (Scheduler().resume if method in self.paused else Scheduler().pause)(method)
        self.paused ^= {method}

    @rule()
    def prune(self):
        self.driver.prune()
        unfinished = [row for row in self.rows.values() if row.status in UNFINISHED]
        needed = {pk for row in unfinished for pk in (*self.parents[row.pk], row.original_id)}
        old = self.driver.now() - 2 * HOUR
        spare = {
            pk
            for pk, row in self.rows.items()
            if row.status in FINAL and row.finished_at < old and pk not in needed
        }
        assert set(Job.objects.values_list("id", flat=True)) == self.rows.keys() - spare

    @invariant()
    def guarantees_hold(self):
        before, self.rows = self.rows, {job.pk: job for job in Job.objects.order_by("id")}
        rows = self.rows.values()
        started = [row for row in rows if row.status == "running"]
        assert sorted(claim.id for claim in self.claims) == [row.pk for row in started]
        assert sum(row.method == "retried" for row in started) <= 2
        for row in rows:
            old = before.get(row.pk)
            assert (row.status in FINAL) == (row.finished_at is not None)
            if old and old.status in FINAL and row.pk not in self.touched:
                assert (row.status, row.finished_at) == (old.status, old.finished_at)
            if old and old.status != row.status == "timed-out" and row.method == "once":
                self.timeouts[row.pk] += 1
            if row.turn == "held" and not (old and old.turn == "held"):
                self.check_turn(row)
        self.touched = set()
        self.follow_ups |= {row.pk for row in rows if row.method == "once:timeout"}
        assert len(self.follow_ups) == self.timeouts.total()
        self.succeeded |= {row.pk for row in rows if row.status == "succeeded"}
        self.ended |= {row.pk for row in rows if row.status in FINAL}
        self.turns = {key: pk for key, pk in self.turns.items() if not self.is_over(pk)}
        self.keys = {
            (method, key): pk
            for (method, key), pk in self.keys.items()
            if pk in self.rows and (key == "idempotency_key" or self.rows[pk].status in WAITING)
        }

    def check_turn(self, row):
        """Nobody in its line is older, but for those that were waiting for other jobs."""
        for other in self.rows.values():
            if other.serial_key == row.serial_key and other.status in WAITING:
                assert self.parents[other.pk] or (row.run_at, row.pk) <= (other.run_at, other.pk)

    def is_over(self, pk):
        return pk not in self.rows or self.rows[pk].status in FINAL

    def has_ever_ended(self, pk):
        return pk in self.ended or pk not in self.rows

    def has_expired(self, row):
        return row.expires_at and row.expires_at <= self.driver.now()

    def teardown(self):
        """No wake-up was lost: left to run, every job ends, unless a failure blocks it."""
        with self.driver:
            for method in list(self.paused):
                self.pause_or_resume(method)
            for _ in range(100):
                while self.claims:
                    self.end()
                    self.guarantees_hold()
                self.pass_time(1)
                self.claim()
                self.guarantees_hold()
                if {row.status for row in self.rows.values()} <= {"blocked", *FINAL}:
                    break
            for row in self.rows.values():
                assert row.status in FINAL or self.is_blocked_by_failure(row.pk)

    def is_blocked_by_failure(self, pk):
        return any(
            self.rows[parent].status in ("blocked", *(("failed", "timed-out") if must else ()))
            for parent, must in self.parents[pk].items()
            if parent in self.rows
        )


@pytest.mark.parametrize("examples", [5, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.timeout(600)
def test_guarantees_hold_after_every_transition(db, settings, monkeypatch, examples):
    fresh = secrets.randbelow(10**9) if os.environ.get("CI") else 4
    seed = int(os.environ.get("STATE_MACHINE_SEED", fresh))
    print(f"To repeat this run, set STATE_MACHINE_SEED={seed}")
    batches.shrink(BATCH, monkeypatch.setattr)
    settings.JOB_HANDLERS = HANDLERS
    settings.TASK_COORDINATOR = {"RETENTION": dict.fromkeys(FINAL, "2h")}
    # Shrinking a failure takes minutes, so it is left to the run that repeats one.
    phases = [*Phase] if "STATE_MACHINE_SEED" in os.environ else [Phase.generate]
    limits = hypothesis.settings(max_examples=examples, stateful_step_count=40, phases=phases)
    run_state_machine_as_test(hypothesis.seed(seed)(Queue), settings=limits)
