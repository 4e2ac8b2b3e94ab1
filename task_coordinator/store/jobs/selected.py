"""Rows that a user has chosen, and that may change before they are locked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from django.db.models import Model, QuerySet
from django.db.models.sql.where import WhereNode

M = TypeVar("M", bound=Model)


class Selected(NamedTuple):
    ids: Sequence[int]
    #: The queryset that they came from, if they must still be in it.
    matching: QuerySet[Any] | None = None

    def lock(self, rows: QuerySet[M], no_key: bool = False) -> QuerySet[M]:
        """Narrows `rows`, which are among the ids, to those that match. They are read locked."""
        locked = rows.order_by("id").select_for_update(no_key=no_key)
        if self.matching is None:
            return locked
        # Match in a statement of its own, whose snapshot is taken once the locks are held.
        ids = [*locked.values_list("id", flat=True)]
        still = _by_id(self.matching.using(rows.db), ids).values_list("pk", flat=True)
        return locked.filter(id__in=[*still])


class _UnindexedWhere(WhereNode):
    def as_sql(self, compiler: Any, connection: Any) -> Any:
        condition, params = super().as_sql(compiler, connection)
        return f"CASE WHEN {condition} THEN true ELSE false END", params


def _by_id(rows: QuerySet[Any], ids: Sequence[int]) -> QuerySet[Any]:
    """Hides the filter from the planner, which could read a million rows for each batch."""
    rows = rows.all()
    rows.query.clear_limits()
    if rows.query.combinator:
        rows = QuerySet(rows.model, using=rows.db).filter(pk__in=rows.order_by().values("pk"))
    rows.query.where = WhereNode([_UnindexedWhere([rows.query.where])])
    return rows.filter(pk__in=ids).order_by()
