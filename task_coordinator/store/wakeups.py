"""Hints that there is work. They only save a wait: polling alone finds everything.

A topic is a method with a ready job, or one of the names below, which no method can have.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from django.db import Error

from task_coordinator.config.conf import conf
from task_coordinator.db import Database, database

logger = logging.getLogger("task_coordinator")

PROMOTE = ":promote"
TICK = ":tick"
CANCEL = ":cancel"
EVERYTHING = ":everything"

#: A process repeats no hint within this many seconds. Listeners look again once it has passed.
QUIET = 0.004
#: A payload holds 8,000 bytes, and a method's name can take 800.
_MOST_TOPICS = 9

#: Callbacks for the hints of this process, by database alias.
subscribers: defaultdict[str, list[Callable[[str], None]]] = defaultdict(list)
_last_sent: dict[tuple[str, str], float] = {}


def send(using: str, *topics: str) -> None:
    """Sends them after the commit: inside a transaction, NOTIFY makes all commits take turns."""
    if not topics:
        return
    db = database(using)
    if db.commits_by_hand:
        _notify(db, topics)  # No hook will run, so PostgreSQL holds them until the commit.
    else:
        db.on_commit(partial(_send_now, db, topics))


def topics_of(payload: str) -> list[str]:
    return payload.split("\n") if payload else [EVERYTHING]


def _send_now(db: Database, topics: Sequence[str]) -> None:
    now = time.monotonic()
    fresh = []
    for topic in topics:
        for subscriber in subscribers[db.alias]:
            subscriber(topic)
        if now - _last_sent.get((db.alias, topic), -QUIET) >= QUIET:
            _last_sent[db.alias, topic] = now
            fresh.append(topic)
    try:
        _notify(db, fresh)
    except Error as error:  # The caller's job is committed, so its call must not fail.
        logger.debug("Could not send a wake-up: %s", error)


def _notify(db: Database, topics: Sequence[str]) -> None:
    if topics and conf().notify:
        db.notify("\n".join(topics) if len(topics) <= _MOST_TOPICS else EVERYTHING)
