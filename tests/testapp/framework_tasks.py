"""Tasks of Django's Tasks framework, under the same names on every Django."""

import asyncio
import os
import signal

import django
from django.core.mail import send_mail

from tests.support.ledger import record

from .models import Note

if django.VERSION >= (6, 0):
    import django.tasks as framework
    from django.tasks import exceptions, signals
else:
    import django_tasks as framework
    from django_tasks import exceptions, signals

__all__ = ["InvalidTask", "exceptions", "framework", "signals"]

InvalidTask = getattr(exceptions, "InvalidTask", None) or exceptions.InvalidTaskError
task = framework.task


REMOTE_TRACEBACK = """Traceback (most recent call last):
  File "remote.py", line 1, in main
OSError: first

During handling of the above exception, another exception occurred:

Traceback (most recent call last):
  File "remote.py", line 3, in main
KeyError: 'second'"""


class Jam(Exception):
    pass


@task
def add(a, b=0):
    record("added", total=a + b)
    return a + b


@task(priority=2)
def echo(value=None):
    return value


@task
async def async_count(seconds=0):
    await asyncio.sleep(seconds)
    return await Note.objects.acount()


@task
def mail(to):
    return send_mail("Welcome", "Hello", None, to)


@task
def index(key):
    return {key: key * 2}


@task
def unstorable():
    return object()


@task
def consume(items):
    items.clear()


@task
def read_note(pk):
    return Note.objects.get(pk=pk).text


@task
def write_note(text, fail=False):
    Note.objects.create(text=text)
    if fail:
        raise Jam
    return {"success": False}


@task(takes_context=True)
def describe(context, failures=0):
    if context.attempt <= failures:
        raise Jam(f"Attempt {context.attempt}")
    context.job.set_progress(1, 1)
    result = context.task_result
    return [context.attempt, result.id, result.status, len(result.errors)]


@task
def throw(how):
    try:
        raise KeyError("the cause")
    except KeyError as cause:
        raise {
            "plain": ValueError("No paper"),
            "bare": Jam(),
            "lines": Jam("first\nOSError: second\n  third"),
            "quoting": Jam(f"The server said:\n{REMOTE_TRACEBACK}"),
            "long": Jam("x" * 100_000),
            "group": ExceptionGroup("several", [cause, OSError()]),
            "exit": SystemExit(3),
        }[how] from cause


@task
def die():
    os.kill(os.getpid(), signal.SIGKILL)


def undeclared():
    record("undeclared")


def hear(signal, task_result, **_):
    name = next(name for name, value in vars(signals).items() if value is signal)
    record(name, id=task_result.id, status=task_result.status)


@task
def listen():
    """From now on, this process records the signals in the ledger."""
    signals.task_started.connect(hear)
    signals.task_finished.connect(hear)


@task
def log_in(user, password, *tokens):
    pass


@task(takes_context=True)
def log_in_with_context(context, user, password, *tokens):
    pass


class Doubling(type(add)):
    def call(self, *args, **kwargs):
        return 2 * super().call(*args, **kwargs)


def doubled(value):
    return value


async def async_doubled(value, seconds=0):
    try:
        await asyncio.sleep(seconds)
    finally:
        record("ended")
    return value


doubled, async_doubled = (
    Doubling(func=f, priority=0, backend="default", queue_name="default", run_after=None)
    for f in (doubled, async_doubled)
)
