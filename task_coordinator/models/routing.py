"""What the models' methods share: above all, which database they act on."""

from __future__ import annotations

from typing import Any, Self, TypeVar

from django.db import models, router
from django.db.models.base import ModelState

Method = TypeVar("Method")


class Pinned(ModelState):
    """The state of an instance that stays with its database, whatever the routers say."""

    adding = False

    def __del__(self) -> None:
        """Django 6.1 would make a cache here only to clear it, once for every job."""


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


def as_deleted(model: type[models.Model], count: int) -> tuple[int, dict[str, int]]:
    return count, {model._meta.label: count} if count else {}
