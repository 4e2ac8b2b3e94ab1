"""The start of a worker process. Nothing here may import models before Django is set up."""

from __future__ import annotations

import fcntl
import gc
import logging
import multiprocessing
import os
import signal
import sys
from dataclasses import dataclass
from typing import Any

import django
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.db.backends.signals import connection_created

from task_coordinator.db import of_connection
from task_coordinator.exceptions import UnknownMethod
from task_coordinator.processor.runtime.phases import Phase
from task_coordinator.processor.runtime.shared_state import SharedState
from task_coordinator.processor.runtime.threads import new_thread
from task_coordinator.processor.runtime.waker import Waker

logger = logging.getLogger("task_coordinator")

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}


@dataclass(frozen=True)
class WorkerConfig:
    """What a supervisor tells each of its workers."""

    using: str
    methods: list[str]
    slots: int
    max_jobs: int | None
    max_memory: int | None
    verbosity: int
    #: By alias. Django's test runner changes them in memory, where a new process would not look.
    database_names: dict[str, Any]


def main(config: WorkerConfig, processor: int, number: int, memory: Any, waker: Waker) -> None:
    os.setpgid(0, 0)
    _die_with_parent()
    shared = SharedState(memory, config.slots)

    def drain(*_: object) -> None:
        shared.shut_down()
        waker.wake()

    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, drain)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.register_at_fork(after_in_child=_restore_signals)
    connection_created.connect(_end_queries_with_process)
    for alias, name in config.database_names.items():
        connections.settings[alias] |= {"NAME": name, "AUTOCOMMIT": True}
    django.setup()
    _serve(config, processor, number, shared, waker)


def _serve(
    config: WorkerConfig, processor: int, number: int, shared: SharedState, waker: Waker
) -> None:
    from task_coordinator.config import registry
    from task_coordinator.processor.runtime import logs
    from task_coordinator.processor.worker.dispatcher import WorkerLimits
    from task_coordinator.processor.worker.worker import Worker

    logs.configure(config.verbosity)
    try:
        handlers = registry.with_follow_ups(map(registry.require, config.methods))
    except (ImproperlyConfigured, UnknownMethod) as error:
        sys.exit(str(error))  # The code on disk has changed since the supervisor started.
    limits = WorkerLimits(config.max_jobs, config.max_memory)
    worker = Worker(config.using, handlers, processor, number, shared, waker, limits, True)
    main_thread = worker.slots.use_main_thread()

    def watch() -> None:
        try:
            worker.start()
            while worker.watch():
                pass
            if shared.phase is Phase.DONE:
                return worker.close()
        except BaseException:
            logger.exception("The worker's watch has died")
        sys.stdout.flush()
        os._exit(1)  # The supervisor sees to the jobs, as after any crash.

    # Keep full collections from walking all of Django, and one round from setting off several.
    # A drain of prefetched jobs is 6% faster for it.
    gc.freeze()
    gc.set_threshold(10_000)
    new_thread("watch", watch).start()
    main_thread.serve()


def _restore_signals() -> None:
    """Otherwise, terminating a process that a handler forked would drain the worker."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _die_with_parent() -> None:
    """Ends the process group when the pipe from the supervisor closes."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    if hasattr(fcntl, "F_SETSIG"):
        # Linux does it itself, even while a handler keeps every Python thread from running.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)

    def wait() -> None:
        parent.join()
        os.killpg(0, signal.SIGKILL)

    new_thread("parent watch", wait).start()


def _end_queries_with_process(connection: Any, **_: object) -> None:
    """Otherwise a killed worker's query runs on, and commits."""
    of_connection(connection).end_queries_with_process()
