"""Sends the signals of a transition, once it has committed."""

import threading
from collections.abc import Callable
from functools import partial

from django.dispatch import Signal

from task_coordinator import signals
from task_coordinator.db import database
from task_coordinator.models import Job


class _Delivery(threading.local):
    """A processor's loops replace `send`, so that no receiver runs on their connections."""

    def __init__(self) -> None:
        self.send: Callable[[Signal, Job], None] = signals.send


delivery = _Delivery()


def announce(using: str, signal: Signal, job: Job) -> None:
    if signal.receivers:
        database(using).on_commit(partial(delivery.send, signal, job))
