"""Reads a dict of options through a table of parsers, and collects every mistake in it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias, TypeVar
from uuid import UUID

from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

from task_coordinator.exceptions import InvalidValue
from task_coordinator.values.payloads import is_storable
from task_coordinator.values.spelling import quote, suggest

T = TypeVar("T")
Parser: TypeAlias = Callable[[Any], Any]

MAX_NAME_LENGTH = 200
MAX_KEY_LENGTH = 255


class Code(IntEnum):
    """The numbers of the system checks."""

    NOT_A_DICT = 1
    UNKNOWN_OPTION = 2
    BAD_VALUE = 3
    BAD_NAME = 4
    CANNOT_IMPORT = 5
    MISSING_OR_CONFLICTING = 6
    UNKNOWN_METHOD = 7
    UNSUPPORTED_DATABASE = 8
    NOT_INSTALLED = 9


@dataclass(frozen=True)
class Mistake:
    code: Code
    place: str
    cause: str
    option: str | None = None

    def __str__(self) -> str:
        option = f"[{quote(self.option)}]" if self.option else ""
        return f"{self.place}{option}: {self.cause}"


class Misconfigured(ImproperlyConfigured):
    def __init__(self, *mistakes: Mistake) -> None:
        super().__init__(*mistakes)
        self.mistakes = mistakes

    def __str__(self) -> str:
        return "\n".join(map(str, self.mistakes))


class _CannotImport(InvalidValue):
    pass


class Options:
    """The options at one place in the settings: `values` holds those that were understood."""

    def __init__(self, place: str, written: object, parsers: Mapping[str, Parser]) -> None:
        self.place = place
        self.written = as_dict(place, written)
        self.values: dict[str, Any] = {}
        self._mistakes: list[Mistake] = []
        for name, value in self.written.items():
            if name not in parsers:
                hint = suggest(name, parsers)
                self.refuse(Code.UNKNOWN_OPTION, f"unknown option {quote(name)}. {hint}")
                continue
            try:
                self.values[name] = parsers[name](value)
            except InvalidValue as error:
                code = Code.CANNOT_IMPORT if isinstance(error, _CannotImport) else Code.BAD_VALUE
                self.refuse(code, str(error), name)

    def refuse(self, code: Code, cause: str, option: str | None = None) -> None:
        self._mistakes.append(Mistake(code, self.place, cause, option))

    def checked(self) -> dict[str, Any]:
        if self._mistakes:
            raise Misconfigured(*self._mistakes)
        return self.values


def as_dict(place: str, value: object) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise Misconfigured(Mistake(Code.NOT_A_DICT, place, f"must be a dict, not {quote(value)}."))
    return value


def argument(name: str, parser: Callable[[Any], T], value: object) -> T:
    """Parses a function's argument, so that an error names it."""
    try:
        return parser(value)
    except InvalidValue as error:
        raise InvalidValue(f"{name}: {error}") from None


def optional(parser: Callable[[Any], T]) -> Callable[[Any], T | None]:
    return lambda value: None if value is None else parser(value)


def integer(least: int, most: int) -> Callable[[Any], int]:
    def parse(value: object) -> int:
        # Values from the environment and the command line come as text.
        if isinstance(value, str) and len(value) < 20:
            digits = value.strip().removeprefix("-")
            value = int(value.strip()) if digits.isdecimal() else value
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            raise InvalidValue(f"{quote(value)} is not a whole number from {least} to {most:,}.")
        return int(value)

    return parse


parse_priority = integer(-100, 100)


def boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidValue(f"{quote(value)} is neither True nor False.")
    return value


def parse_name(value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_NAME_LENGTH:
        raise InvalidValue(f"a name is text of 1 to {MAX_NAME_LENGTH} characters.")
    if not value.isprintable() or value != value.strip():
        raise InvalidValue("a name has no control characters, and no spaces around it.")
    return _plain(value)


def parse_key(value: object) -> str:
    if isinstance(value, UUID) or (type(value) is int and value.bit_length() < 256):
        return str(value)
    if not isinstance(value, str) or not 0 < len(value) <= MAX_KEY_LENGTH:
        raise InvalidValue(
            f"a key is text of 1 to {MAX_KEY_LENGTH} characters, an integer or a UUID,"
            f" not {quote(value)}."
        )
    if not is_storable(value):
        raise InvalidValue("a key cannot contain a NUL character or a lone surrogate.")
    return _plain(value)


def _plain(text: str) -> str:
    """The text of an enum's member or of a lazy object. str() could give the member's name."""
    return text[:]


def function(value: object) -> Callable[..., Any]:
    """A callable, or the dotted path of one."""
    if isinstance(value, str):
        try:
            value = import_string(value.strip())
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise _CannotImport(
                f"cannot import {quote(value)} ({cause}). Correct the path or the module."
            ) from error
    if not callable(value):
        raise InvalidValue(f"{quote(value)} is not a function, or the dotted path of one.")
    return value
