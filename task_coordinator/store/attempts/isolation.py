"""Lets an atomic handler commit under REPEATABLE READ or SERIALIZABLE.

Its last write is to its job's row, which PostgreSQL then refuses if anyone has changed that row
since the transaction's snapshot.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from django.db import connections, transaction

from task_coordinator.store.attempts.claims import AttemptContext, Claim
from task_coordinator.store.waiting import due

_keeps_snapshots: WeakKeyDictionary[psycopg.Connection[Any], bool] = WeakKeyDictionary()


@contextmanager
def undisturbed(claim: Claim) -> Iterator[None]:
    """Around the transaction: sees to it that the processors leave the job's row alone."""
    job = claim.job
    connection = connections[job.database]
    if job._context is None or not _will_keep_a_snapshot(connection):
        yield
        return
    with transaction.atomic(connection.alias), connection.cursor() as cursor:
        cursor.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        # Now, or the promoter would mark it when it gets its first dependant.
        running = due.having(connection.alias, [claim.id], ["running"])
        running.filter(claim=claim.token).update(awaited=True)
    context = job._context[0]
    held_back = AttemptContext(context.is_stopping, lambda: None)
    job._context = held_back, claim.token
    try:
        yield
    finally:
        if claim.saved is None:  # A success has saved its own progress.
            context.progress.update(held_back.progress)


def _will_keep_a_snapshot(connection: Any) -> bool:
    if connection.vendor != "postgresql" or connection.in_atomic_block:
        return False
    connection.ensure_connection()
    if (answer := _keeps_snapshots.get(connection.connection)) is None:
        # The level may come from OPTIONS, or from the server's own settings.
        with transaction.atomic(connection.alias), connection.cursor() as cursor:
            cursor.execute("SHOW transaction_isolation")
            answer = not cursor.fetchone()[0].startswith("read ")
        _keeps_snapshots[connection.connection] = answer
    return answer
