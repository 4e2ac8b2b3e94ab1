"""Handlers that behave and misbehave. Each docstring names the params that it reads."""

import asyncio
import contextlib
import ctypes
import os
import signal
import sys
import time

from django.db import connection

from task_coordinator.exceptions import Abort, Snooze
from tests.support.ledger import is_gate_open, record, recorded

from .models import Note

FOREVER = 3600


def nothing(job):
    """Leaves no trace, not even in the ledger."""


@recorded
def echo(job):
    """Returns its params."""
    return job.params


@recorded
async def async_echo(job):
    return job.params


@recorded
def sleep(job):
    """Sleeps for `seconds`, or for ever."""
    time.sleep(job.params.get("seconds", FOREVER))


@recorded
async def async_sleep(job):
    await asyncio.sleep(job.params.get("seconds", FOREVER))


@recorded
def hold(job):
    """Runs until the test calls `ledger.open_gate()`, with the name in `gate` if there is one."""
    wait_at_gate(job)
    return {"attempt": job.attempt}


@recorded
async def async_hold(job):
    while not is_gate_open(job.params.get("gate", "gate")):
        await asyncio.sleep(0.01)
    return {"attempt": job.attempt}


@recorded
def fail(job):
    """Raises `message` on the first `times` attempts, or on all."""
    if job.attempt <= job.params.get("times", job.attempt):
        raise RuntimeError(job.params.get("message", "Out of paper"))


@recorded
def abort(job):
    raise Abort(job.params.get("message", "No such customer"))


@recorded
def snooze(job):
    """Snoozes for `delay`, `times` times."""
    if times := job.params.get("times", 1):
        raise Snooze(job.params.get("delay", "100ms"), params={**job.params, "times": times - 1})


@recorded
def until_stopping(job):
    """Runs until its processor is asked to stop."""
    while not job.stopping:
        time.sleep(0.01)


@recorded
def swallow(job):
    """Never ends, whatever is raised in it."""
    while True:
        with contextlib.suppress(BaseException):
            while True:
                time.sleep(FOREVER)
        record("swallowed", job)


@recorded
def hold_the_gil(job):
    """Blocks its whole process in C for `seconds`, or for ever, and takes no signal."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ctypes.PyDLL(None).sleep(job.params.get("seconds", FOREVER))
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


@recorded
def long_query(job):
    """Sits in PostgreSQL's pg_sleep for `seconds`, or for ever."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_sleep(%s)", [job.params.get("seconds", FOREVER)])


@recorded
def die(job):
    """Ends its process with `code`, or else by SIGKILL."""
    if "code" in job.params:
        os._exit(job.params["code"])
    os.kill(os.getpid(), signal.SIGKILL)


@recorded
def system_exit(job):
    sys.exit(job.params.get("code", 3))


@recorded
def write_note(job):
    """Saves a Note of `text`; then waits at `gate`, if named; then raises, if `fail` is true."""
    note = Note.objects.create(text=job.params.get("text", ""), job_id=job.pk)
    record("wrote", job)
    if "gate" in job.params:
        wait_at_gate(job)
    if job.params.get("fail"):
        raise RuntimeError("Failed after writing")
    return {"note": note.pk}


def wait_at_gate(job):
    while not is_gate_open(job.params.get("gate", "gate")):
        time.sleep(0.01)
