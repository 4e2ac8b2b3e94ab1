"""Sends the signals of a transition, once it has committed."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial

from django.db import connections
from django.dispatch import Signal

from task_coordinator import signals
from task_coordinator.store import tables


class _Delivery(threading.local):
    """A processor's loops replace `send`, so that no receiver runs on their connections."""

    def __init__(self) -> None:
        self.send: Callable[[Signal, tables.Job], None] = signals.send


delivery = _Delivery()


def announce(using: str, signal: Signal, job: tables.Job) -> None:
    if not signal.receivers:
        return
    connection = connections[using]
    if connection.in_atomic_block:
        connection.on_commit(partial(delivery.send, signal, job))
    else:
        delivery.send(signal, job)
