"""Schedules jobs in transactions, most of which commit: `producer SEED QUICK_JOBS_A_SECOND JOBS`.

After SIGTERM it exits as soon as JOBS have been committed. Each transaction also writes a Note,
which shows afterwards how one ended whose COMMIT got no reply.
"""

import itertools
import random
import signal
import sys
import time
from datetime import UTC, datetime

import django
from django.db import Error, connection, transaction

import task_coordinator
from tests.support.ledger import record

from . import trail

ROUNDS_A_SECOND = 10
SERIAL_KEYS = 8
#: More dependants than a tiny batch holds.
FAN_OUT = 10


class Batch:
    """The jobs of one transaction."""

    def __init__(self, number, dice):
        self.number, self.dice, self.size = number, dice, 0
        self.key = f"key {number // 3}"

    def fill(self, quick):
        chance = self.chance
        self.add("quick", quick)
        self.add("plain", 3, ms=60, fail=chance(0.1), snooze=chance(0.1))
        self.add("retryable", ms=300, fail=self.failures(), snooze=chance(0.1), poison=chance(0.01))
        self.add("async", ms=200, fail=self.failures())
        parents = self.add("atomic", 2, ms=100, fail=self.failures())
        need = self.dice.choice(["after", "after_finished"])
        count = FAN_OUT if chance(0.1) else 1
        self.add("dependant", count, {need: parents}, **{need: [job.id for job in parents]})
        if chance(0.1):
            [parent] = self.add("long", options={"delay": "1h"})
            self.add("dependant", FAN_OUT, {"after": parent}, after=[parent.id], doomed=True)
        due = trail.now() + self.dice.randrange(2_000_000)
        run_at = datetime.fromtimestamp(due / 1e6, UTC)
        self.add("quick", 5, {"run_at": run_at}, due=trail.microseconds(run_at))
        key = {"serial_key": self.dice.randrange(SERIAL_KEYS)}
        method = self.dice.choice(["serial", "serial-plain"])
        self.add(method, options=key, ms=250, fail=chance(0.2), snooze=chance(0.1))
        if chance(0.25):
            self.add("long", ms=1200)
        if chance(0.15):
            self.add("limited", 4, ms=150, fail=chance(0.1))
        if chance(0.05):
            self.add("rated", 10)
        if chance(0.05):
            self.add("hasty", ms=6000, stubborn=chance(0.15))
        task_coordinator.schedule("idempotent", idempotency_key=self.key)

    def add(self, method, count=1, options=None, **params):
        self.size += count
        jobs = [{"batch": self.number, **params}] * count
        return task_coordinator.schedule_many(method, jobs, **(options or {}))

    def chance(self, probability):
        return self.dice.random() < probability

    def failures(self):
        return self.dice.choices([0, 1, 3], [80, 17, 3])[0]


def submit(batch, quick):
    """Returns how many jobs are known to have been committed."""
    from tests.testapp.models import Note

    fate = "rolled back"
    try:
        with transaction.atomic():
            Note.objects.create(text=str(batch.number))
            batch.fill(quick)
            if batch.chance(0.1):
                transaction.set_rollback(True)
                return 0
            fate = "unknown"
        fate = "committed"
        return batch.size
    finally:
        record("transaction", number=batch.number, fate=fate, size=batch.size, key=batch.key)


def meddle(dice):
    """What an operator does from the admin. It is noted first, as its reply may be lost."""
    from task_coordinator.models import Job

    action, method, status = dice.choice(
        [("cancel", "long", "running"), ("retry", "plain", "failed")]
    )
    jobs = Job.objects.filter(method=method, status=status)
    if job := jobs.first():
        record(action, job)
        getattr(jobs.filter(id=job.id), action)()
    cancel_parents()


def cancel_parents():
    """Those that were added only to be cancelled, with all their dependants."""
    from task_coordinator.models import Job

    for job in Job.objects.filter(method="long", status="scheduled"):
        record("cancel", job)
        Job.objects.filter(id=job.id).cancel()


def main(seed, rate, jobs):
    stops = []
    signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
    django.setup()
    record("producing")
    began, committed = time.monotonic(), 0
    for number in itertools.count():
        dice, now = random.Random(f"{seed} {number}"), time.monotonic()
        # What an outage held up is made good a second's worth at a time.
        quick = min(max(int((now - began) * rate) - committed, 1), rate)
        try:
            if stops and committed >= jobs:
                cancel_parents()
                return
            committed += submit(Batch(number, dice), quick)
            if dice.random() < 0.2:
                meddle(dice)
        except Error:
            connection.close()
        time.sleep(max(now + 1 / ROUNDS_A_SECOND - time.monotonic(), 0))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
