"""What the models' methods share: above all, which database they act on."""

from __future__ import annotations

from typing import Any, Self, TypeVar

from django.db import models, router

from task_coordinator.store.jobs import control
from task_coordinator.store.tables import Pinned

Method = TypeVar("Method")


class Routed(models.Model):
    class Meta:
        abstract = True

    def refresh_from_db(self, using: str | None = None, *args: Any, **kwargs: Any) -> None:
        if using is None and isinstance(self._state, Pinned):
            using = self._state.db
        super().refresh_from_db(using, *args, **kwargs)

    @property
    def database(self) -> str:
        """Where the row is written: never a replica that it happened to be read from."""
        if isinstance(self._state, Pinned) and self._state.db:
            return self._state.db
        return router.db_for_write(type(self), instance=self)

    def pin(self) -> Self:
        """Keeps the instance with the database that it came from, whatever the routers say."""
        self._state.__class__ = Pinned
        return self


def alters_data(method: Method) -> Method:
    """No template calls it. As with Django's delete(), a manager offers it only after all()."""
    vars(method).update(alters_data=True, queryset_only=True)
    return method


def change_all(queryset: models.QuerySet[Any], action: control.Action) -> int:
    """Applies the action to the rows that a queryset selects, on the database that it writes to."""
    using = queryset._db or router.db_for_write(queryset.model, **queryset._hints)  # type: ignore[attr-defined]
    ids = list(queryset.using(using).values_list("pk", flat=True))
    return control.in_batches(using, ids, action, queryset)


def as_deleted(model: type[models.Model], count: int) -> tuple[int, dict[str, int]]:
    return count, {model._meta.label: count} if count else {}
