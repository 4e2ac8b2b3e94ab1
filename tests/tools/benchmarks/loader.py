"""Fills the job table by SQL, far faster than any API, for trials that need a big one."""

from django.apps import apps
from django.db import connection

from .systems.base import query

AGO = "now() - interval '1 hour' - n * interval '10 ms'"
COLUMNS_BY_STATUS = {
    "scheduled": {"run_at": "now() + interval '1 day' + n * interval '1 s'"},
    "blocked": {},
    "ready": {},
    "succeeded": {"attempt": "1", "started_at": AGO, "finished_at": AGO},
    "failed": {"attempt": "1", "started_at": AGO, "finished_at": AGO, "error": "'ValueError: no'"},
}


def load_jobs(count, status, **columns):
    """Add `count` jobs of the method "work" in one of the statuses above.

    `columns` are SQL expressions, in which `n` counts down to 1, as in `priority="mod(n, 5)"`.
    Ids are below zero and below those of earlier calls, which sets the rows apart from a trial's.
    """
    meta = apps.get_model("task_coordinator.Job")._meta
    [(lowest,)] = query(f"SELECT least(min(id), 0) FROM {meta.db_table}")
    columns = {
        "id": f"{lowest} - n",
        "method": "'work'",
        "params": "jsonb_build_object('n', n)",
        "status": f"'{status}'",
        "created_at": AGO,
        "run_at": AGO,
        **COLUMNS_BY_STATUS[status],
        **columns,
    }
    defaults = {
        field.column: field.get_db_prep_save(field.get_default(), connection)
        for field in meta.concrete_fields
        if not (field.column in columns or field.null or field.has_db_default())
    }
    names = ", ".join(map(connection.ops.quote_name, [*columns, *defaults]))
    values = [sql.replace("%", "%%") for sql in columns.values()] + ["%s"] * len(defaults)
    query(
        f"INSERT INTO {meta.db_table} ({names})"
        f" SELECT {', '.join(values)} FROM generate_series(%s, 1, -1) AS n",
        [*defaults.values(), count],
    )
