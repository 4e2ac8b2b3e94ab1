"""Operations that are safe on PostgreSQL while processors and the site use the tables.

They belong in this module's `Migration`. Each can be repeated, so a migration that was
interrupted can be run again.
"""

import time
from contextlib import nullcontext
from itertools import count
from typing import Any

from django.db import OperationalError, migrations, transaction

#: A statement that waits for a table's lock holds up every statement behind it.
_LOCK_TIMEOUT = "100ms"
_PAUSE, _TRIES = 0.5, 1200


class Migration(migrations.Migration):
    """PostgreSQL builds no index concurrently in a transaction. SQLite needs one: it copies tables."""

    atomic = False

    def apply(self, project_state: Any, schema_editor: Any, collect_sql: bool = False) -> Any:
        is_online = schema_editor.connection.vendor == "postgresql"
        with nullcontext() if is_online else transaction.atomic(schema_editor.connection.alias):
            return super().apply(project_state, schema_editor, collect_sql)


class AddField(migrations.AddField):
    """The field must be nullable or have a `db_default`, for the last release's inserts."""

    def database_forwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        model = after.apps.get_model(app_label, self.model_name)
        if not _is_online(self, editor, model):
            return super().database_forwards(app_label, editor, before, after)
        if _has_column(editor.connection, model, self.name):
            return None
        for tried in count(1):
            try:
                with transaction.atomic(editor.connection.alias):
                    editor.execute(f"SET LOCAL lock_timeout = '{_LOCK_TIMEOUT}'")
                    return super().database_forwards(app_label, editor, before, after)
            except OperationalError as error:
                if getattr(error.__cause__, "sqlstate", "") != "55P03":
                    raise
                if tried == _TRIES:
                    error.add_note(
                        f"A long transaction uses {model._meta.db_table}. End it, and migrate again."
                    )
                    raise
                time.sleep(_PAUSE)


class AddIndex(migrations.AddIndex):
    def database_forwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        model = after.apps.get_model(app_label, self.model_name)
        if _is_online(self, editor, model):
            _build_index(editor, model, self.index)
        else:
            super().database_forwards(app_label, editor, before, after)


class AddUniqueIndex(migrations.AddConstraint):
    """For a UniqueConstraint with a condition or an expression, which is an index."""

    def database_forwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        model = after.apps.get_model(app_label, self.model_name)
        if _is_online(self, editor, model):
            _build_index(editor, model, self.constraint)
        else:
            super().database_forwards(app_label, editor, before, after)


class RemoveUniqueIndex(migrations.RemoveConstraint):
    def database_forwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        if _is_online(self, editor, after.apps.get_model(app_label, self.model_name)):
            _drop_index(editor, self.name)
        else:
            super().database_forwards(app_label, editor, before, after)


def _is_online(operation: Any, editor: Any, model: Any) -> bool:
    connection = editor.connection
    is_allowed: bool = operation.allow_migrate_model(connection.alias, model)
    return is_allowed and connection.vendor == "postgresql"


def _has_column(connection: Any, model: Any, name: str) -> bool:
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT 1 FROM pg_attribute WHERE attrelid = to_regclass(%s) AND attname = %s",
            [model._meta.db_table, model._meta.get_field(name).column],
        )
        return cursor.fetchone() is not None


def _build_index(editor: Any, model: Any, index: Any) -> None:
    _drop_index(editor, index.name)  # An interrupted build leaves an invalid index behind.
    statement = str(index.create_sql(model, editor))
    editor.execute(statement.replace(" INDEX ", " INDEX CONCURRENTLY ", 1), None)


def _drop_index(editor: Any, name: str) -> None:
    editor.execute(f"DROP INDEX CONCURRENTLY IF EXISTS {editor.quote_name(name)}")
