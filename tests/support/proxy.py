"""A loopback TCP proxy in front of PostgreSQL that delays, drops and cuts connections.

A fault picks connections by `role`, the last word of the processor's `application_name`
("dispatcher", "listener", "heartbeat", "coordinator" or "housekeeper"), or takes them all. The
kernel still acknowledges what the proxy drops, so TCP keepalives notice nothing: only deadlines
can.
"""

import contextlib
import re
import socket
import threading
import time
from dataclasses import dataclass, field

from .servers import HOST

TO_SERVER, TO_CLIENT = "to server", "to client"
APPLICATION_NAME = re.compile(rb"\0application_name\0([^\0]*)\0")


@dataclass(eq=False)
class Link:
    """One client's connection."""

    client: socket.socket
    server: socket.socket
    application_name: str = ""
    is_cut: bool = False

    @property
    def role(self):
        return self.application_name.removeprefix("task_coordinator ")


@dataclass(eq=False)
class Fault:
    """A delay or a drop. `hits` counts the chunks that it has held up."""

    seconds: float
    role: str | None
    direction: str | None
    after: bytes | None
    only: list[Link] | None
    hits: int = 0
    triggered: set[Link] = field(default_factory=set)

    def catches(self, link, direction, chunk):
        if self.role not in (None, link.role) or (self.only is not None and link not in self.only):
            return False
        if self.after is None or (direction == TO_SERVER and self.after in chunk):
            self.triggered.add(link)
        return link in self.triggered and self.direction in (None, direction)


class Proxy:
    """Forwards its own `host` and `port` to those of `server`, inside a `with` block."""

    host = HOST

    def __init__(self, server):
        self._address = (server.host, server.port)
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self._changed = threading.Condition()
        self._links = []
        self._faults = []
        self._threads = []
        self._refusing = self._closing = False

    def __enter__(self):
        self._acceptor = _start_thread(self._accept)
        return self

    def __exit__(self, *exc_info):
        self._closing = True
        socket.create_connection((self.host, self.port)).close()
        self._acceptor.join()
        self._listener.close()
        self.cut()
        for thread in self._threads:
            thread.join()

    def links(self, role=None):
        """The open connections."""
        with self._changed:
            return [link for link in self._links if role in (None, link.role)]

    def delay(self, seconds, role=None, direction=None, *, after=None, new=True):
        """Hold each chunk for `seconds`, until `heal()`. Returns the Fault.

        With `after`, a connection is hit only from when its client sends those bytes. With
        `new=False` later connections are spared, as when a firewall forgets the open ones.
        """
        with self._changed:
            fault = Fault(seconds, role, direction, after, None if new else self.links())
            self._faults.append(fault)
        return fault

    def drop(self, role=None, direction=None, **options):
        """A black hole: nothing passes, not even a close. `heal()` delivers it, as TCP would."""
        return self.delay(float("inf"), role, direction, **options)

    def cut(self, role=None, direction=None):
        """Close connections and lose what they hold; return how many.

        With TO_CLIENT only the client is hung up on, and what it had sent may still arrive. With
        TO_SERVER only the server is.
        """
        with self._changed:
            links = self.links(role)
            for link in links:
                link.is_cut = direction is None
                for side, end in [(TO_CLIENT, link.client), (TO_SERVER, link.server)]:
                    if direction in (None, side):
                        _shut_down(end, socket.SHUT_RDWR)
            self._changed.notify_all()
        return len(links)

    def refuse(self):
        """Hang up on new connections, until `heal()`."""
        self._refusing = True

    def heal(self, *faults):
        """End the given faults, or all of them."""
        with self._changed:
            self._faults = [fault for fault in self._faults if faults and fault not in faults]
            self._refusing = self._refusing and bool(faults)
            self._changed.notify_all()

    def _accept(self):
        while not self._closing:
            client, _ = self._listener.accept()
            link = Link(client, socket.socket())
            if self._refusing or self._closing or link.server.connect_ex(self._address):
                link.client.close()
                link.server.close()
                continue
            with self._changed:
                self._links.append(link)
            self._threads.append(_start_thread(self._serve, link))

    def _serve(self, link):
        with link.client, link.server:
            replies = _start_thread(self._pump, link, TO_CLIENT, link.server, link.client)
            self._pump(link, TO_SERVER, link.client, link.server)
            replies.join()
            with self._changed:
                self._links.remove(link)

    def _pump(self, link, direction, source, target):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while chunk := source.recv(1 << 16):
                if not link.application_name and (name := APPLICATION_NAME.search(chunk)):
                    link.application_name = name[1].decode()
                self._hold(link, direction, chunk)
                target.sendall(chunk)
        self._hold(link, direction, b"")
        _shut_down(target, socket.SHUT_WR)

    def _hold(self, link, direction, chunk):
        arrived = time.monotonic()
        with self._changed:
            faults = [fault for fault in self._faults if fault.catches(link, direction, chunk)]
            for fault in faults:
                fault.hits += 1
            while not link.is_cut:
                seconds = max((f.seconds for f in faults if f in self._faults), default=0)
                if (left := arrived + seconds - time.monotonic()) <= 0:
                    return
                self._changed.wait(min(left, 60))


def _start_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, name="proxy", daemon=True)
    thread.start()
    return thread


def _shut_down(end, how):
    with contextlib.suppress(OSError):
        end.shutdown(how)
