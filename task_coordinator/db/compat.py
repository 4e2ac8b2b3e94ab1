"""What the app needs of a queryset that Django has no public API for."""

from collections.abc import Sequence
from typing import Any

from django.db import router
from django.db.models import QuerySet
from django.db.models.expressions import Col
from django.db.models.query import FlatValuesListIterable
from django.db.models.sql.where import WhereNode


def chosen_alias(rows: Any) -> str | None:
    """The alias that was given to `using()`, if any."""
    alias: str | None = rows._db
    return alias


def write_alias(rows: Any) -> str:
    return chosen_alias(rows) or router.db_for_write(rows.model, **rows._hints)


def is_flat_list(rows: Any) -> bool:
    return rows._iterable_class is FlatValuesListIterable


def selects_fields(rows: Any) -> bool:
    """Whether `values()` or `values_list()` has named some."""
    return bool(rows._fields)


def erase(rows: QuerySet[Any]) -> int:
    """Deletes rows without loading them, which a global delete receiver would have Django do."""
    return rows._raw_delete(rows.db) or 0


def among_ids(rows: QuerySet[Any], ids: Sequence[int]) -> QuerySet[Any]:
    """Those of the ids that pass the queryset's filters, whatever its slice.

    The filters are hidden from the planner, which could follow them through a million rows.
    """
    rows = rows.all()
    rows.query.clear_limits()
    # A window function would be computed over the ids alone, so it stays in a subquery.
    if rows.query.combinator or rows.query.where.contains_over_clause:
        rows = QuerySet(rows.model, using=rows.db).filter(pk__in=rows.order_by().values("pk"))
    where = rows.query.where
    if where.connector == "AND" and not where.negated:
        # Drop the filters on the id, which cannot have changed. They may list a million values.
        where.children = [child for child in where.children if not _is_on_pk(child, rows)]
    rows.query.where = WhereNode([_UnindexedWhere([where])])
    return rows.filter(pk__in=ids).order_by()


def _is_on_pk(node: Any, rows: QuerySet[Any]) -> bool:
    if isinstance(node, WhereNode):
        return bool(node.children) and all(_is_on_pk(child, rows) for child in node.children)
    column = getattr(node, "lhs", None)
    is_pk = isinstance(column, Col) and column.target == rows.model._meta.pk
    return bool(is_pk and column.alias == rows.query.base_table and node.rhs_is_direct_value())  # type: ignore[union-attr]


class _UnindexedWhere(WhereNode):
    def as_sql(self, compiler: Any, connection: Any) -> Any:
        condition, params = super().as_sql(compiler, connection)
        return f"CASE WHEN {condition} THEN true ELSE false END", params
