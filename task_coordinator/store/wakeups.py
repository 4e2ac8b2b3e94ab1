"""Hints that there is work. They only save a wait: polling alone finds everything.

A topic is a method with a ready job, or one of the names below, which no method can have.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import psycopg
from django.db.backends.base.base import BaseDatabaseWrapper
from psycopg.sql import SQL, Identifier

from task_coordinator.config.conf import conf

logger = logging.getLogger("task_coordinator")

CHANNEL = "task_coordinator"
PROMOTE = ":promote"
TICK = ":tick"
CANCEL = ":cancel"
EVERYTHING = ":everything"

#: A process repeats no hint within this many seconds. Listeners look again once it has passed.
QUIET = 0.004

#: Callbacks for the hints of this process, by database alias.
subscribers: defaultdict[str, list[Callable[[str], None]]] = defaultdict(list)
_last_sent: dict[tuple[str, str], float] = {}


def send(connection: BaseDatabaseWrapper, *topics: str) -> None:
    """Hints after the commit: inside a transaction, NOTIFY would make all commits take turns."""
    if connection.autocommit and not connection.in_atomic_block:
        _send(connection, topics)
    elif connection.in_atomic_block and connection.commit_on_exit:
        connection.on_commit(partial(_send, connection, topics))
    elif topics and connection.vendor == "postgresql" and conf().notify:
        # Django runs no hook after a commit by hand, so PostgreSQL holds the hint until then.
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_notify(%s, %s)", [CHANNEL, _payload(topics)])


def _send(connection: BaseDatabaseWrapper, topics: tuple[str, ...]) -> None:
    now = time.monotonic()
    fresh = []
    for topic in topics:
        for subscriber in subscribers[connection.alias]:
            subscriber(topic)
        if now - _last_sent.get((connection.alias, topic), -QUIET) >= QUIET:
            _last_sent[connection.alias, topic] = now
            fresh.append(topic)
    if not fresh or connection.vendor != "postgresql" or not conf().notify:
        return
    try:
        if connection.connection is not None:
            connection.connection.execute(_notify_sql(_payload(fresh)))
    except psycopg.Error as error:
        # The job is committed. An error here would make its caller schedule it again.
        connection.errors_occurred = True
        logger.debug("Could not send a wake-up: %s", error)


def _payload(topics: Sequence[str]) -> str:
    # A payload holds 8,000 bytes, and a method's name can take 800.
    return "\n".join(topics) if len(topics) < 10 else EVERYTHING


@lru_cache(maxsize=1024)
def _notify_sql(payload: str) -> bytes:
    return SQL("NOTIFY {}, {}").format(Identifier(CHANNEL), payload).as_bytes(None)
