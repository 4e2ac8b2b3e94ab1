"""Restarts a command when the site's code changes. Nothing here may import models.

Django's autoreloader will not do: it runs the command off the main thread, where signals cannot
be handled, and leaves its children behind.
"""

from __future__ import annotations

import logging
import multiprocessing
import os
import signal
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import django
from django.apps import apps
from django.conf import settings
from django.core.management import CommandError, call_command
from django.utils.autoreload import iter_all_python_module_files

from task_coordinator.processor.runtime.threads import new_thread
from task_coordinator.processor.runtime.waker import Waker
from task_coordinator.processor.supervisor.worker_main import STOP_SIGNALS

logger = logging.getLogger("task_coordinator")

_LOOK_EVERY = 0.5
_INSTALLED = tuple(
    f"{Path(sysconfig.get_path(name)).resolve()}{os.sep}"
    for name in ("stdlib", "purelib", "platlib")
)


class Reloader:
    def __init__(self, command: str, options: Mapping[str, Any]) -> None:
        self._arguments = (command, options)
        self._waker = Waker()
        self._process: BaseProcess | None = None
        self._is_stopping = False

    def run(self) -> int:
        """Until a stop signal. Returns the exit code of the command, if it was then running."""
        before = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS}
        try:
            code = 0
            while not self._is_stopping:
                code = self._run_once()
            return code
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            self._waker.close()

    def _run_once(self) -> int:
        stamps = _stamps()
        process = multiprocessing.get_context("spawn").Process(target=_main, args=self._arguments)
        process.start()
        self._process, has_ended = process, False
        if self._is_stopping:
            process.terminate()
        while not self._is_stopping:
            if changed := _stamps().items() ^ stamps.items():
                logger.info("%s changed. Reloading once the running jobs end.", min(changed)[0])
                process.terminate()
                break
            if not has_ended and (has_ended := not process.is_alive()):
                logger.warning("The processor has ended. It starts again when the code changes.")
            wait([self._waker.fileno()], _LOOK_EVERY)
        process.join()
        # A signal that comes while the command starts up ends it before it can exit by itself.
        return 0 if has_ended or process.exitcode == -signal.SIGTERM else process.exitcode or 0

    def _on_signal(self, *_: object) -> None:
        self._is_stopping = True
        if self._process:
            self._process.terminate()
        self._waker.wake()


def _main(command: str, options: Mapping[str, Any]) -> None:
    # Leave the terminal's process group, or one Ctrl-C would come from it and from the reloader.
    os.setpgid(0, 0)
    new_thread("parent watch", _stop_with_parent).start()
    django.setup()
    try:
        call_command(command, **options)
    except CommandError as error:
        sys.exit(str(error))


def _stop_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    while True:  # The second signal stops running jobs too.
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.2)


def _stamps() -> dict[Path, tuple[int, int]]:
    """For each of the site's own Python files: when it was written, and its size."""
    loaded = {path for path in iter_all_python_module_files() if _is_own(path)}
    # Handlers and tasks are imported only by the workers, so the directories are watched too.
    roots = {Path(app.path).resolve() for app in apps.get_app_configs()}
    roots.add(Path(getattr(settings, "BASE_DIR", None) or sys.path[0]).resolve())
    stamps = {}
    for path in loaded.union(*(_sources(root) for root in roots if _is_own(root))):
        with suppress(OSError):
            status = path.stat()
            stamps[path] = status.st_mtime_ns, status.st_size
    return stamps


def _is_own(path: Path) -> bool:
    return not f"{path}{os.sep}".startswith(_INSTALLED)


def _sources(root: Path) -> Iterator[Path]:
    for directory, children, files in os.walk(root):
        if "pyvenv.cfg" in files:
            children.clear()
            continue
        # Python can import only from a directory whose name is an identifier.
        children[:] = [name for name in children if name.isidentifier() and name != "node_modules"]
        yield from (Path(directory, name) for name in files if name.endswith(".py"))
