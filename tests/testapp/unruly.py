"""Handlers, middleware and receivers that put a processor's slots to the test."""

import asyncio
import contextlib
import contextvars
import ctypes
import functools
import multiprocessing
import os
import subprocess
import sys
import threading
import time

from asgiref.sync import sync_to_async
from django.db import connection, transaction
from django.utils import timezone, translation

from task_coordinator import signals
from task_coordinator.exceptions import Abort, Snooze
from tests.support.ledger import is_gate_open, record, recorded

from . import handlers
from .handlers import FOREVER, wait_at_gate
from .models import Note

SIGNALS = ("job_started", "job_finished", "job_timed_out", "possible_overrun")
RESULTS = {
    "nan": float("nan"),
    "object": object(),
    "nul": {"text": "a\0b"},
    "surrogate": "\ud800",
    "huge": "x" * 10**7,
    "snowman": "\N{SNOWMAN}",
}
tenant = contextvars.ContextVar("tenant", default=None)


def entry(name, **options):
    """An entry of JOB_HANDLERS for a function of this module, or else of handlers.py."""
    module = __name__ if name in globals() else handlers.__name__
    return {"handle": f"{module}.{name}", **options}


def as_async(handle):
    async def twin(job):
        return await sync_to_async(handle)(job)

    return twin


@recorded
def odd_result(job):
    return RESULTS[job.params["kind"]]


@recorded
def odd_error(job):
    raise RuntimeError(RESULTS[job.params["kind"]] if job.params["kind"] != "nul" else "a\0b")


@recorded
def odd_snooze(job):
    raise Snooze(job.params["delay"], {"value": RESULTS[job.params.get("kind", "snowman")]})


@recorded
def interrupt_itself(job):
    raise KeyboardInterrupt


def broken_backoff(job):
    raise ZeroDivisionError


def backoff_from_the_database(job):
    return f"{Note.objects.count() + job.attempt}h"


@recorded
def report_original(job):
    return {"id": job.original.pk, "status": job.original.status}


@recorded
def dawdle(job):
    """Never ends, but wakes often enough for any thread to be interrupted. Then writes a Note."""
    try:
        while True:
            time.sleep(0.01)
    finally:
        Note.objects.create(job_id=job.pk)


@recorded
async def async_dawdle(job):
    try:
        await asyncio.sleep(FOREVER)
    finally:
        await Note.objects.acreate(job_id=job.pk)


@recorded
def query_then_clean_up(job):
    try:
        with connection.cursor() as cursor:
            cursor.execute(
                "WITH RECURSIVE endless(n) AS (SELECT 1 UNION ALL SELECT n FROM endless)"
                " SELECT count(*) FROM endless"
                if connection.vendor == "sqlite"
                else "SELECT pg_sleep(3600)"
            )
    finally:
        _write_slowly(job)


def _write_slowly(job):
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_sleep(0.1)")
    Note.objects.create(job_id=job.pk)


@recorded
def clean_up_slowly(job):
    Note.objects.exists()
    try:
        while True:
            time.sleep(0.01)
    finally:
        _write_slowly(job)


@recorded
def ignore_the_stop(job):
    with contextlib.suppress(BaseException):
        while True:
            time.sleep(0.01)
    return "done after all"


@recorded
async def async_ignore_the_stop(job):
    with contextlib.suppress(BaseException):
        await asyncio.sleep(FOREVER)
    return "done after all"


@recorded
def hold_stubbornly(job):
    """Ends only at its gate, whatever is raised in it."""
    while True:
        with contextlib.suppress(BaseException):
            return wait_at_gate(job)


@recorded
async def async_swallow(job):
    while True:
        with contextlib.suppress(BaseException):
            await asyncio.sleep(FOREVER)


@recorded
async def block_the_loop(job):
    ctypes.CDLL(None).sleep(FOREVER)


@recorded
async def hog_the_loop(job):
    try:
        while True:
            pass
    finally:
        await Note.objects.acreate(job_id=job.pk)


@recorded
async def cancel_itself(job):
    await Note.objects.aexists()
    asyncio.current_task().cancel()


@recorded
def count_cut_sleeps(job):
    """Sleeps in C until its gate opens, and counts the sleeps that a signal cut short."""
    cuts = 0
    while not is_gate_open():
        cuts += ctypes.CDLL(None).usleep(50_000) != 0
    return cuts


@recorded
def breed(job):
    """Starts a child, and one in a session of its own, and then never ends."""
    command = ["sleep", str(FOREVER)]
    children = [subprocess.Popen(command, start_new_session=apart) for apart in (False, True)]
    record("bred", job, pids=[child.pid for child in children])
    handlers.swallow.__wrapped__(job)


@recorded
def terminate_a_fork(job):
    context = multiprocessing.get_context("fork")
    is_up = context.Event()
    child = context.Process(target=lambda: (is_up.set(), time.sleep(FOREVER)))
    child.start()
    is_up.wait()
    child.terminate()
    child.join(10)
    return {"code": child.exitcode, "stopping": job.stopping}


@recorded
def query_unheeding(job):
    """Its INSERT commits after `seconds`, unless the server notices that its client is gone."""
    with connection.cursor() as cursor:
        cursor.execute(
            "INSERT INTO testapp_note (text) SELECT '' FROM pg_sleep(%s)", [job.params["seconds"]]
        )


@recorded
def snooze_when_stopping(job):
    handlers.until_stopping.__wrapped__(job)
    raise Snooze("0s", {"position": 7})


@recorded
async def async_write_when_stopping(job):
    while not job.stopping:
        await asyncio.sleep(0.01)
    await Note.objects.acreate()


@recorded
def make_a_mess(job):
    timezone.activate("Asia/Tokyo")
    translation.activate("de")
    tenant.set("acme")
    connection.force_debug_cursor = True
    Note.objects.exists()
    if job.params["leave"] == "atomic":
        transaction.atomic().__enter__()
        Note.objects.create()
    elif job.params["leave"] == "manual":
        transaction.set_autocommit(False)
        Note.objects.create()
    elif job.params["leave"] == "begin":
        connection.cursor().execute("BEGIN")
        Note.objects.create()
    elif job.params["leave"] == "broken":
        connection.connection.close()
    elif job.params["leave"] == "closed":
        connection.close()


@recorded
def look_around(job):
    return {
        "zone": timezone.get_current_timezone_name(),
        "language": translation.get_language(),
        "tenant": tenant.get(),
        "queries": len(connection.queries_log),
        "notes": Note.objects.count(),
        "autocommit": transaction.get_autocommit(),
    }


@recorded
def backend_pid(job):
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return cursor.fetchone()[0]


@recorded
def where(job):
    return {"main": threading.current_thread() is threading.main_thread(), "pid": os.getpid()}


@contextlib.contextmanager
def outer(job):
    record("enter outer", job)
    token = tenant.set(job.params.get("tenant"))
    try:
        yield
    except BaseException as error:
        record("outer saw", job, error=type(error).__name__)
        raise
    finally:
        tenant.reset(token)
        record("leave outer", job)


@contextlib.contextmanager
def inner(job):
    record("enter inner", job)
    if job.params.get("refuse"):
        raise PermissionError("No such tenant")
    yield


def _note_signal(name, job, **_):
    record(name, job, status=job.status, result=job.result)


def _raise(error, **_):
    raise error


@contextlib.contextmanager
def hearing(raising=None):
    """Each signal goes into the ledger, and then to a receiver that raises, if one is asked for."""
    with contextlib.ExitStack() as stack:
        for name in SIGNALS:
            receivers = [functools.partial(_note_signal, name)]
            receivers += [functools.partial(_raise, raising)] if raising else []
            for receiver in receivers:
                getattr(signals, name).connect(receiver, weak=False)
                stack.callback(getattr(signals, name).disconnect, receiver)
        yield


if "HEAR_SIGNALS" in os.environ:
    _hearing = hearing()
    _hearing.__enter__()

for _name in ("fail", "abort", "snooze"):
    globals()[f"async_{_name}"] = as_async(getattr(handlers, _name))
for _handle in (odd_result, odd_error, odd_snooze, make_a_mess, look_around, backend_pid):
    globals()[f"async_{_handle.__name__}"] = as_async(_handle)
async_query_then_clean_up = as_async(query_then_clean_up)
hold_in_a_sync_call = as_async(handlers.hold)


@recorded
async def async_interrupt_itself(job):
    raise KeyboardInterrupt


@recorded
async def async_system_exit(job):
    sys.exit(3)


@recorded
async def raise_in_a_group(job):
    """Raises each exception named in `names` in a task of its own, two groups deep."""
    exceptions = {"abort": Abort("No such customer"), "snooze": Snooze("1h"), "bug": OSError()}

    async def throw(name):
        raise exceptions[name]

    async with asyncio.TaskGroup(), asyncio.TaskGroup() as inner:
        for name in job.params["names"]:
            inner.create_task(throw(name))
