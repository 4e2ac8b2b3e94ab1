"""The one place that knows PostgreSQL from SQLite.

The rest of the app uses the ORM, or writes a whole statement in PostgreSQL's SQL and gives it to
`database(using).run()`. Parameters are written as in psql, `:name`, and `:batch` is always set.
`sqlite.py` lists the few PostgreSQL phrases that it translates.

A queue's statistics are always stale, so statements leave the planner little choice:

- `id = ANY(ARRAY(SELECT ...))` stands for a join, which could be planned as a scan.
- `status || ''` keeps the planner off the indexes on status, where the ids are known.
- A statement repeats the condition of the partial index that it needs. SQLite requires that.
"""

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import load_backend

from task_coordinator.db.base import Database
from task_coordinator.db.sqlite import SQLite

__all__ = ["Database", "database", "of_connection", "own_database"]

_ATTRIBUTE = "task_coordinator_database"


def database(using: str) -> Database:
    """The calling thread's connection to that alias."""
    return of_connection(connections[using])


def of_connection(connection: BaseDatabaseWrapper) -> Database:
    try:
        found: Database = connection.__dict__[_ATTRIBUTE]
    except KeyError:
        found = connection.__dict__[_ATTRIBUTE] = _class_for(connection)(connection)
    return found


def own_database(using: str, role: str) -> Database:
    """A new, unopened connection for one of a processor's loops, outside Django's pool."""
    site = database(using)
    options = site.own_options(role)
    own = {"OPTIONS": options, "AUTOCOMMIT": True, "CONN_HEALTH_CHECKS": False}
    settings = connections.settings[using] | own
    connection = load_backend(settings["ENGINE"]).DatabaseWrapper(settings, using)
    found = connection.__dict__[_ATTRIBUTE] = _class_for(connection, is_own=True)(connection)
    return found


def _class_for(connection: BaseDatabaseWrapper, is_own: bool = False) -> type[Database]:
    if connection.vendor == "sqlite":
        return SQLite
    if connection.vendor != "postgresql" or connection.Database.__name__ != "psycopg":  # type: ignore[attr-defined]
        return Database
    # Imported late, as psycopg cannot be imported on a host that has no libpq.
    from task_coordinator.db.postgres.database import Postgres
    from task_coordinator.db.postgres.own import OwnPostgres

    return OwnPostgres if is_own else Postgres
