"""Sorts the database's errors by what cures them."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from django.db import DataError, Error

from task_coordinator.values.masking import masked_text

#: A lock timeout, a deadlock, and a row that has changed since the transaction's snapshot.
_CONTENTION = ("55P03", "40P01", "40001", "SQLITE_BUSY", "SQLITE_LOCKED")
#: A lost connection, a server that is stopping or that a failover has made read-only, a session
#: that was idle for too long, and prepared statements that are gone.
_OUTAGE = ("08", "57P", "25006", "25P03", "26000")
QUERY_CANCELLED = "57014"
NO_PREPARED_STATEMENT = "26000"


class ErrorKind(Enum):
    #: Another transaction is in the way. Try again soon.
    CONTENTION = auto()
    #: The connection is of no use. Open another.
    OUTAGE = auto()
    #: The database refuses this statement, as for a trigger or a missing right. Others may work.
    REFUSAL = auto()


def kind(error: BaseException) -> ErrorKind:
    name = code(error)
    if name.startswith(_CONTENTION):
        return ErrorKind.CONTENTION
    # An error with no code comes from the driver, which has lost its connection or refuses a value.
    is_lost = not name and not isinstance(error, DataError)
    return ErrorKind.OUTAGE if is_lost or name.startswith(_OUTAGE) else ErrorKind.REFUSAL


@contextmanager
def refusal_ignored() -> Iterator[None]:
    try:
        yield
    except Error as error:
        if kind(error) is not ErrorKind.REFUSAL:
            raise


def code(error: BaseException) -> str:
    """PostgreSQL's SQLSTATE or SQLite's error name, for Django's error or the driver's own."""
    cause = error.__cause__ or error
    return getattr(cause, "sqlstate", None) or getattr(cause, "sqlite_errorname", "")


def summary(error: BaseException) -> str:
    """The first line. Those after it may quote a whole row."""
    return masked_text(str(error).strip().partition("\n")[0])[:300]


def is_missing_table(error: BaseException) -> bool:
    return code(error) == "42P01" or str(error).startswith("no such table")
