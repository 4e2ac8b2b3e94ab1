"""The processor's own connections, and what may be done on a connection behind a pooler.

Session settings and prepared statements would leak to other clients of a transaction-mode pooler,
so they are used only on a connection that goes straight to the server.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import psycopg
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import load_backend

from task_coordinator.config.conf import conf

_direct: WeakKeyDictionary[psycopg.Connection[Any], bool] = WeakKeyDictionary()
_loses_statements: WeakSet[psycopg.Connection[Any]] = WeakSet()


@dataclass(frozen=True)
class Session:
    """One of the processor's own PostgreSQL connections."""

    cursor: psycopg.Cursor[Any]
    #: What each transaction must begin with, when the session cannot keep settings.
    preamble: str


def take_over(alias: str, role: str) -> BaseDatabaseWrapper:
    """Gives the calling thread a connection of its own for `alias`."""
    connections[alias] = connection = apart(alias, role)
    return connection


def apart(alias: str, role: str) -> BaseDatabaseWrapper:
    """A connection outside Django's pool, which soon gives up on a server that does not answer."""
    site = connections.settings[alias]
    options = dict(site["OPTIONS"])
    if connections[alias].vendor == "postgresql":
        for name in ("pool", "isolation_level", "server_side_binding", "cursor_factory"):
            options.pop(name, None)
        options = {"connect_timeout": 5, **options, "application_name": f"task_coordinator {role}"}
    own = {**site, "OPTIONS": options, "AUTOCOMMIT": True, "CONN_HEALTH_CHECKS": False}
    connection: BaseDatabaseWrapper = load_backend(site["ENGINE"]).DatabaseWrapper(own, alias)
    return connection


def connect(connection: BaseDatabaseWrapper) -> None:
    """Opens a connection from `take_over`."""
    connection.ensure_connection()
    if connection.vendor != "postgresql":
        return
    raw = connection.connection
    with connection.wrap_database_errors:
        if is_direct(raw):
            raw.execute(_settings("SET", "default_transaction_isolation"))
            raw.prepare_threshold = 0 if may_prepare(connection) else None
            session = Session(psycopg.Cursor(raw, row_factory=psycopg.rows.tuple_row), "")
            session.cursor.format = psycopg.pq.Format.BINARY
        else:
            preamble = _settings("SET LOCAL", "transaction_isolation")
            session = Session(psycopg.ClientCursor(raw), preamble)
    vars(connection)["task_coordinator_session"] = session


def own(connection: BaseDatabaseWrapper) -> Session | None:
    return vars(connection).get("task_coordinator_session")


def is_direct(raw: psycopg.Connection[Any]) -> bool:
    """A pooler gives its client a made-up process id, which the server then contradicts."""
    if (direct := _direct.get(raw)) is None:
        row = raw.execute("SELECT pg_backend_pid()").fetchone()
        direct = _direct[raw] = row == (raw.info.backend_pid,)
    return direct


def may_prepare(connection: BaseDatabaseWrapper) -> bool:
    options, raw = connection.settings_dict["OPTIONS"], connection.connection
    # A pool's reset may run DISCARD ALL, which drops prepared statements unknown to psycopg.
    is_reset = isinstance(pool := options.get("pool"), dict) and pool.get("reset")
    is_refused = options.get("prepare_threshold", 0) is None
    return not (is_refused or is_reset or raw in _loses_statements) and is_direct(raw)


def stop_preparing(connection: BaseDatabaseWrapper) -> None:
    """For a connection whose prepared statements the site has dropped."""
    _loses_statements.add(connection.connection)


def idle_limit() -> str:
    """How long a frozen process may hold row locks."""
    return f"{conf().lease.total_seconds() * 1000:.0f}ms"


def _settings(verb: str, isolation: str) -> str:
    values = {
        isolation: "read committed",
        # A queue's statistics are always stale, and every statement here has an index to follow.
        "enable_seqscan": "off",
        "enable_bitmapscan": "off",
        "enable_sort": "off",
        "enable_incremental_sort": "off",
        "plan_cache_mode": "force_generic_plan",
        "jit": "off",
        "lock_timeout": "200ms",
        "idle_in_transaction_session_timeout": idle_limit(),
    }
    return "".join(f"{verb} {name} = '{value}';" for name, value in values.items())
