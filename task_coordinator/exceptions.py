"""What the app raises, and what a handler may raise to steer its job."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datetime import timedelta


class CoordinatorError(Exception):
    """The base of every error that this app raises."""


class InvalidValue(CoordinatorError, ValueError):
    """An argument or an option has a value that cannot be used."""


class InvalidParams(InvalidValue):
    """The params would not reach the handler as they were passed."""


class UnknownMethod(CoordinatorError, LookupError):
    """No handler is declared for the method."""


class InvalidTransition(CoordinatorError):
    """The state of the job or schedule does not allow the call. Nothing was changed."""


class Abort(Exception):
    """Raise it in a handler to fail the job, with no retry."""


class Snooze(Exception):
    """Raise it in a handler to run the job again later. The attempt is not counted."""

    def __init__(self, delay: timedelta | str, params: dict[str, Any] | None = None) -> None:
        super().__init__(delay)
        self.delay = delay
        self.params = params


class Interrupted(KeyboardInterrupt):
    """Raised inside a sync handler to stop it.

    psycopg cancels its running query only for a KeyboardInterrupt.
    """
