"""What the jobs do. Every system's handlers call these, with the job's number."""

import asyncio
import time

from django.apps import apps

from . import ledger

WAIT = 0.02

noop = ledger.current().enter


def write(n):
    noop(n)
    apps.get_model("project.Row").objects.create(n=n)


def wait(n):
    noop(n)
    time.sleep(WAIT)


async def async_wait(n):
    noop(n)
    await asyncio.sleep(WAIT)


def fail(n):
    noop(n)
    raise ValueError("This job always fails.")
