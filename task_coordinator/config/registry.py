"""The methods of JOB_HANDLERS and of TASKS, each parsed once, when it is first used."""

from __future__ import annotations

import inspect
import logging
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, TypeAlias

from asgiref.sync import iscoroutinefunction
from django.conf import settings
from django.core.signals import setting_changed
from django.dispatch import receiver

from task_coordinator.config import options, queues
from task_coordinator.config.conf import conf
from task_coordinator.config.options import Code, Misconfigured, Mistake, optional
from task_coordinator.exceptions import InvalidValue, UnknownMethod
from task_coordinator.values.durations import (
    Rate,
    parse_duration,
    parse_positive_duration,
    parse_rate,
)
from task_coordinator.values.spelling import quote, suggest
from task_coordinator.values.statuses import Status

#: The settings are parsed below the models, so here a job has no type.
Job: TypeAlias = Any

logger = logging.getLogger("task_coordinator")

# For a final status: the option that names its follow-up, and the suffix of that job's method.
FOLLOW_UPS: dict[str, tuple[str, str]] = {
    Status.TIMED_OUT: ("handle_timeout", "timeout"),
    Status.FAILED: ("handle_failure", "failure"),
}


@dataclass(frozen=True)
class Handler:
    method: str
    handle: Callable[[Job], Any]
    timeout: timedelta | None
    is_async: bool
    handle_timeout: Callable[[Job], Any] | None = None
    handle_failure: Callable[[Job], Any] | None = None
    retries: int = 0
    backoff: timedelta | Callable[[Job], Any] | None = None
    priority: int = 0
    expires: timedelta | None = None
    atomic: bool = False
    concurrency: int | None = None
    rate_limit: Rate | None = None

    @property
    def is_limited(self) -> bool:
        return bool(self.concurrency or self.rate_limit)

    @property
    def can_prefetch(self) -> bool:
        """Whether first attempts may be claimed before a slot is free for them."""
        return self.retries > 0 and not self.atomic and not self.is_limited

    def follow_up(self, status: str) -> Handler | None:
        """The handler of the job that is added when one of this method ends with `status`."""
        if status not in FOLLOW_UPS:
            return None
        option, suffix = FOLLOW_UPS[status]
        if (handle := getattr(self, option)) is None:
            return None
        method = f"{self.method}:{suffix}"
        return Handler(method, handle, conf().timeout, _is_async(handle))

    def retry_delay(self, job: Job) -> timedelta:
        if isinstance(self.backoff, timedelta):
            return self.backoff
        if self.backoff is not None:
            try:
                return parse_duration(self.backoff(job))
            except (Exception, SystemExit):
                logger.exception("The backoff of %s failed, so the default applies", job)
        seconds = 5 * 2 ** min(job.attempt - 1, 10) * random.uniform(1, 1.25)
        return timedelta(seconds=min(seconds, 3600))


def _is_async(handle: Callable[..., Any]) -> bool:
    return iscoroutinefunction(handle) or iscoroutinefunction(type(handle).__call__)


def _parse_handle(value: object) -> Callable[..., Any]:
    handle = options.function(value)
    if inspect.isgeneratorfunction(handle) or inspect.isasyncgenfunction(handle):
        raise InvalidValue("a generator would never run. Use return, not yield.")
    try:
        inspect.signature(handle, follow_wrapped=False).bind("job")
    except TypeError:
        raise InvalidValue("the function must take one argument, the job.") from None
    except ValueError:
        pass  # Some built-in callables have no signature.
    return handle


def _parse_backoff(value: object) -> timedelta | Callable[..., Any]:
    is_path = isinstance(value, str) and "." in value and value.strip()[0].isidentifier()
    return _parse_handle(value) if is_path or callable(value) else parse_duration(value)


PARSERS: dict[str, options.Parser] = {
    "handle": _parse_handle,
    "handle_timeout": optional(_parse_handle),
    "handle_failure": optional(_parse_handle),
    "timeout": optional(parse_positive_duration),
    "retries": options.integer(0, 1_000_000_000),
    "backoff": optional(_parse_backoff),
    "priority": options.parse_priority,
    "expires": optional(parse_positive_duration),
    "atomic": options.boolean,
    "concurrency": optional(options.integer(1, 1_000_000)),
    "rate_limit": optional(parse_rate),
}
_QUEUE_PARSERS = {option: parser for option, parser in PARSERS.items() if option != "handle"}


def _job_handlers() -> Mapping[str, object]:
    return options.as_dict("JOB_HANDLERS", getattr(settings, "JOB_HANDLERS", {}))


@cache
def task_queues() -> Mapping[str, queues.Queue]:
    """The methods that run Django's tasks."""
    return queues.parse(_QUEUE_PARSERS, _job_handlers())


@cache
def entries() -> Mapping[str, object]:
    """What JOB_HANDLERS says for each declared method. For a queue, that may be nothing."""
    return {**{method: {} for method in task_queues()}, **_job_handlers()}


def require(method: object) -> str:
    """The method, if users may schedule it."""
    if not isinstance(method, str) or method not in entries():
        raise _unknown(method)
    return method


def declared(method: object) -> Handler:
    return parse_entry(require(method))


@cache
def known() -> Mapping[str, Handler]:
    """Every handler that this process could run, follow-ups included."""
    return with_follow_ups(entries())


def parse_patterns(given: Any) -> list[str]:
    """A name or glob, or several."""
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    values: list[Any] = [*given] if is_several else [given]
    if not all(isinstance(value, str) for value in values):
        raise InvalidValue(f"{quote(given)} is not a name, or a list of names.")
    return values


def select(methods: Iterable[str] | None, excluded: Iterable[str] = ()) -> dict[str, Handler]:
    """The handlers that names or globs choose, with their follow-ups. `None` chooses all."""
    patterns = options.argument("methods", optional(parse_patterns), methods)
    chosen = set(entries()) if patterns is None else _matching(patterns)
    chosen -= _matching(excluded)
    if not chosen:
        cure = "Exclude fewer." if excluded else "Name one, or give None for all."
        cure = cure if entries() else "Declare one in the JOB_HANDLERS setting."
        raise UnknownMethod(f"There is no method to serve. {cure}")
    return with_follow_ups(sorted(chosen))


def _matching(patterns: Iterable[str]) -> set[str]:
    names = set()
    for pattern in map(str.strip, patterns):
        found = {name for name in entries() if name == pattern or fnmatchcase(name, pattern)}
        if not found and (method := pattern.partition(":")[0]) in entries():
            raise UnknownMethod(
                f"{quote(pattern)} is served with its method. Name {quote(method)} instead."
            )
        if not found:
            raise _unknown(pattern)
        names |= found
    return names


def with_follow_ups(methods: Iterable[str]) -> dict[str, Handler]:
    handlers = [parse_entry(method) for method in methods]
    follow_ups = [handler.follow_up(status) for handler in handlers for status in FOLLOW_UPS]
    return {handler.method: handler for handler in (*handlers, *follow_ups) if handler}


def _unknown(method: object) -> UnknownMethod:
    hint = suggest(method, map(str, entries())) if entries() else "Declare it there."
    return UnknownMethod(f"{quote(method)} is not a method in JOB_HANDLERS. {hint}")


@cache
def parse_entry(method: str) -> Handler:
    place, entry = f"JOB_HANDLERS[{quote(method)}]", entries()[method]
    try:
        method = queues.parse_method(method)
    except InvalidValue as error:
        raise Misconfigured(Mistake(Code.BAD_NAME, place, str(error))) from None
    read = options.Options(
        place, entry if isinstance(entry, Mapping) else {"handle": entry}, PARSERS
    )
    queue = task_queues().get(method)
    if queue and "handle" in read.written:
        cause = 'it is a queue in TASKS, and runs tasks. Remove "handle", or rename the method.'
        read.refuse(Code.MISSING_OR_CONFLICTING, cause)
    elif not queue and "handle" not in read.written:
        cause = 'the option "handle" is required.'
        if method.startswith(queues.PREFIX):
            hint = suggest(method, task_queues()) if task_queues() else ""
            cause = f"{cause} Only a queue in TASKS goes without, and this is none. {hint}".strip()
        read.refuse(Code.MISSING_OR_CONFLICTING, cause)
    values = {**(queue.values if queue else {}), **read.checked()}
    if "timeout" not in values:
        values["timeout"] = conf().timeout
    return Handler(method=method, is_async=_is_async(values["handle"]), **values)


@receiver(setting_changed)
def _forget(**_: object) -> None:
    for cached in (task_queues, entries, known, parse_entry):
        cached.cache_clear()
