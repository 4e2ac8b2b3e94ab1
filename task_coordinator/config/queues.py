"""The queues that the TASKS setting gives to this app's backend. Each is a method."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from django.conf import settings
from django.utils.module_loading import import_string

from task_coordinator.config import options
from task_coordinator.config.conf import parse_alias
from task_coordinator.config.options import Code, Misconfigured, Mistake, Options, Parser
from task_coordinator.exceptions import InvalidValue
from task_coordinator.values.spelling import quote, suggest

PREFIX = "tasks."
DEFAULT = "default"
BACKEND = "task_coordinator.backend.TaskBackend"
#: By path, as the backend needs the Tasks framework, which not every site has.
_HANDLE = "task_coordinator.backend.running.run"


@dataclass(frozen=True)
class Queue:
    #: The first alias in TASKS that has it, and the handler options that it gets there.
    alias: str
    values: Mapping[str, Any]


def backends() -> dict[str, Mapping[str, Any]]:
    """The entries of TASKS that use this app, the default one first."""
    written = getattr(settings, "TASKS", None)
    entries = written.items() if isinstance(written, Mapping) else ()
    ours = [(alias, entry) for alias, entry in entries if _is_ours(entry)]
    return dict(sorted(ours, key=lambda item: item[0] != DEFAULT))


def parse(parsers: Mapping[str, Parser], handlers: Mapping[Any, Any]) -> dict[str, Queue]:
    """By method. `parsers` read a queue's options, and `handlers` is JOB_HANDLERS."""
    found: dict[str, Queue] = {}
    mistakes: list[Mistake] = []
    for alias, entry in backends().items():
        place = f"TASKS[{quote(alias)}]"
        try:
            for name, values in _read_backend(place, entry, parsers, handlers).items():
                first = found.setdefault(PREFIX + name, Queue(alias, values))
                if first.values != values:
                    cause = (
                        f"the queue {quote(name)} has other options in TASKS[{quote(first.alias)}]."
                        " Give it the same options in both, or rename one."
                    )
                    mistakes.append(Mistake(Code.MISSING_OR_CONFLICTING, place, cause))
        except Misconfigured as error:
            mistakes += error.mistakes
    if mistakes:
        raise Misconfigured(*mistakes)
    return found


def parse_method(value: object) -> str:
    if ":" in (method := options.parse_name(value)):
        raise InvalidValue('":" is kept for the names of follow-up jobs. Use "." instead.')
    return method


def _is_ours(entry: object) -> bool:
    path = entry.get("BACKEND") if isinstance(entry, Mapping) else None
    if not isinstance(path, str) or path == BACKEND:
        return path == BACKEND
    try:
        return any(f"{c.__module__}.{c.__name__}" == BACKEND for c in import_string(path).__mro__)
    except (ImportError, AttributeError):
        return False  # The framework's own check reports it.


def _read_backend(
    place: str, entry: Mapping[str, Any], parsers: Mapping[str, Parser], handlers: Mapping[Any, Any]
) -> dict[str, dict[str, Any]]:
    """The handler options of each queue, by its name."""
    keys: dict[str, Parser] = {"BACKEND": str, "QUEUES": _parse_names, "OPTIONS": _as_written}
    backend = Options(place, entry, keys).checked()
    handle = _import_handle(place)
    place += '["OPTIONS"]'
    own = {"database": options.optional(parse_alias), "queues": _as_written}
    shared = Options(place, backend.get("OPTIONS", {}), {**parsers, **own}).checked()
    shared.pop("database", None)
    place += '["queues"]'
    each = options.as_dict(place, shared.pop("queues", {}))
    # An empty QUEUES allows any name. Those that the settings mention get a method of their own.
    names = backend.get("QUEUES", [DEFAULT]) or [DEFAULT, *_mentioned(place, each, handlers)]
    queues: dict[str, dict[str, Any]] = {name: {**shared, "handle": handle} for name in names}
    mistakes: list[Mistake] = []
    for name, written in each.items():
        if name not in queues:
            cause = f"{quote(name)} is not in QUEUES. {suggest(name, names)}"
            mistakes.append(Mistake(Code.UNKNOWN_METHOD, place, cause))
            continue
        try:
            queues[name] |= Options(f"{place}[{quote(name)}]", written, parsers).checked()
        except Misconfigured as error:
            mistakes += error.mistakes
    if mistakes:
        raise Misconfigured(*mistakes)
    return queues


def _mentioned(place: str, each: Collection[Any], handlers: Mapping[Any, Any]) -> list[str]:
    try:
        names = _parse_names([*each])
    except InvalidValue as error:
        raise Misconfigured(Mistake(Code.BAD_NAME, place, str(error))) from None
    return names + [
        method.removeprefix(PREFIX)
        for method, entry in handlers.items()
        if str(method).startswith(PREFIX) and isinstance(entry, Mapping) and "handle" not in entry
    ]


def _parse_names(value: object) -> list[str]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise InvalidValue(f'must be a list of names, such as ["default"], not {quote(value)}.')
    for name in value:
        options.argument(quote(name), options.parse_name, name)
        options.argument(quote(name), parse_method, PREFIX + name)
    return [*value]


def _as_written(value: object) -> object:
    return value


def _import_handle(place: str) -> object:
    try:
        return import_string(_HANDLE)
    except ImportError as error:
        raise Misconfigured(Mistake(Code.CANNOT_IMPORT, place, str(error), "BACKEND")) from error
