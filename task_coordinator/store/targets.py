"""Works through rows that a user has chosen, and that may change before they are locked."""

from collections.abc import Callable
from typing import TypeVar

from django.db.models import Model, QuerySet

from task_coordinator.db import batching, compat, database
from task_coordinator.models.operations import Targets

M = TypeVar("M", bound=Model)


def in_batches(targets: Targets, change: Callable[[Targets], int]) -> int:
    """Calls `change` in short transactions, and adds up what it counts."""
    changed = 0
    for ids in batching.split(sorted(set(targets.ids))):
        # The savepoint keeps a ProtectedError from spoiling the caller's transaction.
        with database(targets.using).transaction(savepoint=True):
            changed += change(targets._replace(ids=ids))
    return changed


def lock(targets: Targets, rows: QuerySet[M], no_key: bool = False) -> QuerySet[M]:
    """Narrows `rows`, which are among the targets, to those that match once they are locked."""
    locked = rows.order_by("id").select_for_update(no_key=no_key)
    if targets.matching is None:
        return locked
    # Match in a statement of its own, whose snapshot is taken once the locks are held.
    ids = [*locked.values_list("id", flat=True)]
    still = compat.among_ids(targets.matching.using(targets.using), ids)
    return locked.filter(id__in=[*still.values_list("pk", flat=True)])
