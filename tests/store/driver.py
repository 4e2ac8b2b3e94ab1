"""Takes a processor's steps one at a time, so that a test can act between any two."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db import connections, transaction

from task_coordinator.config import registry
from task_coordinator.db import clock, database, own_database
from task_coordinator.models import Job
from task_coordinator.models.attempt_context import AttemptContext
from task_coordinator.store.attempts import claiming, recording
from task_coordinator.store.attempts.claims import Kind, Outcome
from task_coordinator.store.cluster import leases
from task_coordinator.store.jobs import retention
from task_coordinator.store.waiting import lost_marks, promoter

DB = "default"
#: The statuses in which each call from outside is allowed.
ALLOWED = {
    "cancel": ("scheduled", "blocked", "ready", "running"),
    "retry": ("failed", "timed-out", "cancelled"),
    "reschedule": ("scheduled", "blocked", "ready"),
    "delete": ("scheduled", "blocked", "ready", "succeeded", "failed", "timed-out", "cancelled"),
}


class Driver(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        profile = leases.Profile([], [], 1)
        leases.renew(DB, profile, timedelta(days=10_000))
        self._promoter = promoter.Promoter(DB)
        self.claimant = claiming.Claimant(
            profile.id, 1, AttemptContext(lambda: False, lambda: None)
        )

    def promote(self):
        """Until nothing more can be done."""
        for _ in range(500):
            if not self.promote_once():
                return
        raise AssertionError("The promoter never runs out of work")

    def promote_once(self):
        return self._promoter.advance(promoter.look(DB))

    def request(self, method, most=1):
        return claiming.claim(
            DB, self.claimant, claiming.Request(registry.known()[method], most, most)
        )

    def claim(self, method="echo", most=1000):
        """Promotes, then claims what is ready."""
        self.promote()
        return [*self.request(method, most).claims]

    def end(self, claims, kind="succeeded", **details):
        for claim in claims:
            claim.outcome = Outcome(Kind(kind), **details)
        return recording.record(DB, claims)

    def run(self, method="echo", kind="succeeded", **details):
        """Ends what is ready now as `kind`, promotes, and returns the ids."""
        claims = self.claim(method)
        self.end(claims, kind, **details)
        self.promote()
        return [claim.id for claim in claims]

    def sweep(self):
        return sum(lost_marks.sweep(DB))

    def prune(self):
        return list(retention.prune(DB))

    def skip(self, **duration):
        self.enter_context(clock.running_ahead(timedelta(**duration)))

    def now(self):
        return database(DB).now()


@pytest.fixture
def driver(db):
    with Driver() as driver:
        yield driver


@pytest.fixture
def background(transactional_db):
    """A driver on a connection like a processor's, with its planner settings and lock timeout."""
    with own_session(), Driver() as driver:
        yield driver


@contextlib.contextmanager
def own_session():
    usual = connections[DB]
    db = own_database(DB, "test")
    own = connections[DB] = db.connection
    try:
        db.connect()
        yield own
    finally:
        own.close()
        connections[DB] = usual


class Caller:
    """A transaction that stays open on another connection, until the test ends it."""

    def __init__(self):
        self._thread = ThreadPoolExecutor(1)
        self._block = transaction.atomic()
        self.do(self._block.__enter__)

    def start(self, function, *args, **kwargs):
        return self._thread.submit(function, *args, **kwargs)

    def do(self, function, *args, **kwargs):
        return self.start(function, *args, **kwargs).result(30)

    def end(self, commit):
        if self._block:
            block, self._block = self._block, None
            self.do(transaction.set_rollback, not commit)
            self.do(block.__exit__, None, None, None)
            self.do(connections.close_all)
            self._thread.shutdown()


@pytest.fixture
def callers(transactional_db):
    """Call it to open a transaction. Those left open are rolled back."""
    opened = []
    yield lambda: opened.append(Caller()) or opened[-1]
    for caller in opened:
        caller.end(commit=False)


def is_anyone_waiting_for_a_lock():
    with connections[DB].cursor() as cursor:
        cursor.execute("SELECT 1 FROM pg_locks WHERE NOT granted")
        return bool(cursor.fetchone())


def statuses(*jobs):
    stored = dict(Job.objects.filter(pk__in=[job.pk for job in jobs]).values_list("pk", "status"))
    return [stored.get(job.pk) for job in jobs]


def ids(things):
    return [thing.id for thing in things]
