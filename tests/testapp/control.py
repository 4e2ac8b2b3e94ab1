"""Handlers for the tests of atomic jobs, keys and limits."""

import asyncio
import time

from django.db import IntegrityError, connection, transaction
from django.db.models import F

from task_coordinator import aschedule, schedule
from task_coordinator.exceptions import Snooze
from tests.support.ledger import is_gate_open, record, recorded

from .handlers import wait_at_gate
from .models import Note


def entry(name, **options):
    return {"handle": f"{__name__}.{name}", **options}


def _end(job):
    match job.params.get("end"):
        case "raise":
            raise RuntimeError("Failed after writing")
        case "snooze":
            raise Snooze("1h")
        case "report":
            return {"success": False}
    return {"written": True}


@recorded
def write(job):
    """Saves a Note and schedules a job, waits at `gate` if named, then ends as `end` says."""
    Note.objects.create(job_id=job.pk)
    schedule("unserved", after=job)
    job.set_progress(1, 2)
    record("wrote", job)
    if "gate" in job.params:
        wait_at_gate(job)
    return _end(job)


@recorded
async def async_write(job):
    await Note.objects.acreate(job_id=job.pk)
    await aschedule("unserved", after=job)
    job.set_progress(1, 2)
    record("wrote", job)
    while "gate" in job.params and not is_gate_open(job.params["gate"]):
        await asyncio.sleep(0.01)
    return _end(job)


def swallow_database_error(job):
    note = Note.objects.create(job_id=job.pk)
    try:
        Note.objects.create(pk=note.pk)
    except IntegrityError:
        return {"swallowed": True}


def fail_at_commit(job):
    Note.objects.create(job_id=job.pk)
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO auth_user_groups (user_id, group_id) VALUES (-1, -1)")


def fail_after_commit(job):
    Note.objects.create(job_id=job.pk)
    transaction.on_commit(lambda: 1 / 0)


@recorded
def transfer(job):
    """Moves `amount` between two Notes, whose `job_id` stands for a balance."""
    moves = {job.params["from"]: -job.params["amount"], job.params["to"]: job.params["amount"]}
    for account in sorted(moves):
        Note.objects.filter(pk=account).update(job_id=F("job_id") + moves[account])
        time.sleep(0.005)


@recorded
def sum_up(job):
    return sum(parent.result["n"] for parent in job.dependencies)
