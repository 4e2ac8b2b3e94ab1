"""Wakes a loop, from any thread, process or signal handler."""

import select
import socket
from contextlib import suppress


class Waker:
    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()

    def wake(self, topic: str = "") -> None:
        # Ignore a full buffer: it wakes the loop anyway, and polling finds what the topic would.
        with suppress(OSError):
            self._writer.send(f"{topic}\n".encode(), socket.MSG_DONTWAIT)

    def wait(self, seconds: float) -> set[str]:
        """The topics that were sent, at the latest after `seconds`."""
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        if not poll.poll(min(max(seconds, 0), 3600) * 1000):
            return set()
        return set(self._reader.recv(2**16).decode(errors="replace").split("\n"))

    def fileno(self) -> int:
        return self._reader.fileno()

    def close(self) -> None:
        for end in (self._reader, self._writer):
            with suppress(OSError):
                end.close()
