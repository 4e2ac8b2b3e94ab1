"""Lets an atomic handler commit under REPEATABLE READ or SERIALIZABLE.

Its last write is to its job's row, which PostgreSQL refuses if anyone has changed that row since
the transaction's snapshot. Processors change it for two reasons: to mark it awaited, and to save
its progress. So the first is done beforehand, and the second is held back.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from task_coordinator.db import database
from task_coordinator.models.attempt_context import AttemptContext
from task_coordinator.store import transitions
from task_coordinator.store.attempts.claims import Claim


@contextmanager
def undisturbed(claim: Claim) -> Iterator[None]:
    """Goes around the handler's transaction."""
    job = claim.job
    db = database(job.database)
    if job._context is None or not db.keeps_snapshots():
        yield
        return
    with db.transaction():
        db.connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        transitions.MARK_AWAITED.apply_each(db.alias, [{"id": claim.id, "token": claim.token}])
    context, token = job._context
    held_back = AttemptContext(context.is_stopping, lambda: None)
    job._context = held_back, token
    try:
        yield
    finally:
        if claim.committed is None:  # A success has saved its own progress.
            context.progress.update(held_back.progress)
