"""Runs the site and its processors as child processes, for `demo` and `serve`."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import IO, TypeVar

from django.conf import settings
from django.core.management import CommandError, call_command
from django.db import OperationalError

HOST = "127.0.0.1"
T = TypeVar("T")


class Services(contextlib.ExitStack):
    """Leaving the `with` block, by Ctrl-C or SIGTERM too, stops all that was started in it."""

    def __init__(self, port: int, output: IO[bytes] | None = None) -> None:
        super().__init__()
        self.port = usable_port(port)
        self.url = f"http://{HOST}:{self.port}"
        self._output = output
        self._running: list[subprocess.Popen[bytes]] = []
        signal.signal(signal.SIGTERM, signal.default_int_handler)

    def start_site(self) -> None:
        try:
            call_command("migrate", verbosity=0)
        except OperationalError as error:
            raise CommandError(f"Cannot use the database; check DATABASE_URL. {error}") from error
        self.start("runserver", "--noreload", "--insecure", f"{HOST}:{self.port}")
        self.wait_until(self._is_listening, "the site to start")

    def start(self, *arguments: str) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, settings.BASE_DIR / "manage.py", *arguments],
            env={**os.environ, "SUPPLIERS_URL": self.url},
            stdout=self._output,
            stderr=self._output,
        )
        self._running.append(process)
        self.callback(self.stop, process)
        return process

    def stop(self, process: subprocess.Popen[bytes]) -> None:
        self._running = [other for other in self._running if other is not process]
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            # A processor that has lost its database waits for it, to save its outcomes.
            process.kill()
            process.wait()

    def wait_until(self, condition: Callable[[], T | None], what: str, seconds: float = 30) -> T:
        """Return the first true value of `condition`. Gives up if a service exits."""
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            for process in self._running:
                if process.poll() is not None:
                    raise CommandError(f"{process.args[2]} exited with code {process.returncode}.")
            if time.monotonic() > deadline:
                raise CommandError(f"Waited {seconds} s in vain for {what}.")
            time.sleep(0.1)
        return value

    def _is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0


def usable_port(port: int) -> int:
    """`port` if it is free; any free one for 0."""
    try:
        with socket.create_server((HOST, port)) as probe:
            return probe.getsockname()[1]
    except (OSError, OverflowError) as error:
        raise CommandError(
            f'Cannot listen on port {port}: {error}. Pick another: make serve ARGS="--port 8001"'
        ) from error
