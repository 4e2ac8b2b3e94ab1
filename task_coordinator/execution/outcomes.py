"""Turns what a handler returned or raised into an outcome."""

import traceback
from dataclasses import replace

from task_coordinator.config.conf import conf
from task_coordinator.exceptions import Abort, InvalidValue, Snooze
from task_coordinator.store.attempts.claims import PLAIN_SUCCESS, Claim, Kind, Outcome
from task_coordinator.values import payloads
from task_coordinator.values.durations import parse_duration
from task_coordinator.values.statuses import FAILURES

_REPORTED_FAILURE = 'The handler returned "success": false.'


def of_return(value: object) -> Outcome:
    if value is None:
        return PLAIN_SUCCESS
    if type(value) is Outcome:
        return value
    failed = isinstance(value, dict) and dict.get(value, "success") is False
    result, error = None, _REPORTED_FAILURE if failed else ""
    try:
        result = payloads.encode(value, conf().max_payload_bytes, "result")
    except Exception as cause:  # A dict of the handler's own type can raise anything.
        error = payloads.storable(f"{error} The result was not stored: {cause}".lstrip())
    return Outcome(Kind.FAILED if failed else Kind.SUCCEEDED, result, error)


def of_exception(exception: BaseException) -> Outcome:
    leaves = _leaves(exception)
    if isinstance(snooze := leaves[0], Snooze) and all(isinstance(e, Snooze) for e in leaves):
        try:
            params, limit = snooze.params, conf().max_payload_bytes
            encoded = None if params is None else payloads.encode_params(params, limit)
            return Outcome(Kind.SNOOZED, delay=parse_duration(snooze.delay), params=encoded)
        except InvalidValue as mistake:
            exception = mistake
    return Outcome(Kind.FAILED, error=_describe(exception), exception=exception)


def of_stop(stop: Outcome, exception: BaseException | None) -> Outcome:
    """A stopped attempt ends as it was told to, whatever the handler made of it."""
    if exception is None:
        return stop
    return replace(stop, error=f"{stop.error}\n\n{_describe(exception)}", exception=exception)


def conclude(claim: Claim, outcome: Outcome) -> None:
    """Gives the claim its outcome, with a delay if the job gets another attempt."""
    is_setback = outcome.kind in FAILURES
    is_aborted = any(isinstance(leaf, Abort) for leaf in _leaves(outcome.exception))
    if is_setback and claim.may_retry and not is_aborted:
        claim.job.error = outcome.error
        outcome = replace(outcome, delay=claim.handler.retry_delay(claim.job))
    claim.outcome = outcome


def _leaves(exception: BaseException | None) -> list[BaseException | None]:
    """The exception or, for a group such as a TaskGroup raises, those in it."""
    if isinstance(exception, BaseExceptionGroup):
        return [leaf for member in exception.exceptions for leaf in _leaves(member)]
    return [exception]


def _describe(exception: BaseException) -> str:
    # Our own frames say nothing about the job.
    frames = exception.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    lines = traceback.format_exception(type(exception), exception, frames)
    return payloads.storable("".join(lines).rstrip())
