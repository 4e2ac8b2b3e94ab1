"""Each run signs its result, its error and its writes, so that the checker knows whose they are.

Params: `ms`, the longest that a run lasts; `fail`, how many attempts raise; `snooze`, once;
`stubborn`, to ignore interruptions; `poison`, to kill the worker at the first attempt.
"""

import asyncio
import os
import random
import signal
import time

from django.dispatch import receiver

from task_coordinator.exceptions import Snooze
from task_coordinator.signals import possible_overrun
from tests.testapp.models import Note

from . import trail
from .methods import SNOOZE_MS
from .trail import Event

PULSE = 0.02


def quick(job):
    return _sign(job, trail.start(job))


def work(job):
    return _work(job, trail.start(job))


def write(job):
    run = trail.start(job)
    Note.objects.create(job_id=job.id, text=str(run))
    return _work(job, run)


async def async_work(job):
    run = trail.start(job)
    for _ in _pulses(job, run):
        await asyncio.sleep(PULSE)
    return _conclude(job, run)


@receiver(possible_overrun)
def note_overrun(job, **_):
    trail.write(Event.OVERRUN, job, 0)


def _work(job, run):
    for _ in _pulses(job, run):
        try:
            time.sleep(PULSE)
        except BaseException:
            trail.write(Event.ALIVE, job, run)
            if not job.params.get("stubborn"):
                raise
    return _conclude(job, run)


def _pulses(job, run):
    """Counted, not timed, so that a frozen run still has work to do when it thaws."""
    seconds = random.Random(job.id + job.attempt).uniform(0.5, 1) * job.params["ms"] / 1000
    for _ in range(int(seconds / PULSE)):
        yield
        trail.write(Event.ALIVE, job, run)


def _conclude(job, run):
    params = job.params
    if params.get("poison") and job.attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if params.get("snooze"):
        trail.write(Event.SNOOZED, job, run)
        raise Snooze(f"{SNOOZE_MS}ms", params={**params, "snooze": False})
    if job.attempt <= params.get("fail", 0):
        trail.write(Event.RAISED, job, run)
        raise RuntimeError(f"signed by run {run}")
    return _sign(job, run)


def _sign(job, run):
    trail.write(Event.RETURNED, job, run)
    return run
