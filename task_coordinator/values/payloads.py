"""Params, results and error text, in a form that the database returns unchanged.

`json.dumps` will not do: it turns keys into strings in silence, writes floats that jsonb reads
back as other numbers, and does not stop at a size limit.
"""

import json
import math
import re
from datetime import date, time
from decimal import Decimal
from json.encoder import encode_basestring
from typing import Any
from uuid import UUID

from django.db.models import Model
from django.utils.datastructures import MultiValueDict
from django.utils.functional import LazyObject, Promise

from task_coordinator.exceptions import InvalidParams
from task_coordinator.values.spelling import quote

MAX_DEPTH = 100
MAX_ERROR_LENGTH = 20_000
NO_SIZE_LIMIT = 2**62

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_MAX_INTEGER_BITS = 14_000  # Python refuses to read integers of more than 4,300 digits.


class Encoded(str):
    """JSON text. A model's payload field decodes it when it is first read."""

    __slots__ = ()


class PayloadEncoder(json.JSONEncoder):
    """Makes the ORM write payloads as `encode` does."""

    def encode(self, o: Any) -> str:
        return o if isinstance(o, Encoded) else encode(o, NO_SIZE_LIMIT, "the value")


class _Refusal(Exception):
    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[object] = []


class _TooLarge(Exception):
    pass


def encode_params(params: object, limit: int) -> Encoded:
    if params is None:
        return Encoded("{}")
    if not isinstance(params, dict):
        raise InvalidParams(f'params must be a dict, such as {{"id": 7}}, not {_kind(params)}.')
    return encode(params, limit, "params")


def encode(value: object, limit: int, name: str) -> Encoded:
    """The value as JSON of at most `limit` bytes. An error calls the value `name`."""
    try:
        text = _write(value, limit, 0)
        if (len(text) if text.isascii() else len(text.encode())) > limit:
            raise _TooLarge
    except _Refusal as refusal:
        steps = [f"[{quote(step)}]" for step in reversed(refusal.path)]
        place = "".join(steps[:10]) + ("..." if len(steps) > 10 else "")
        raise InvalidParams(f"{name}{place} {refusal.reason}") from None
    except _TooLarge:
        raise InvalidParams(
            f"{name} is larger than MAX_PAYLOAD_BYTES ({limit:,} bytes) as JSON."
            " Store the data elsewhere, and pass its id."
        ) from None
    return Encoded(text)


def is_storable(text: str) -> bool:
    return "\0" not in text and (text.isascii() or not _UNSTORABLE.search(text))


def storable(text: str, limit: int = MAX_ERROR_LENGTH) -> str:
    """Any text, cut in the middle to about `limit` and with what no database holds escaped."""
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]} [... {len(text) - 2 * half:,} characters cut ...] {text[-half:]}"
    return _UNSTORABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _write(value: Any, room: int, depth: int) -> str:
    # Text and numbers are told by their own type: a lazy object answers isinstance() for its value.
    kind = type(value)
    if issubclass(kind, str):
        return _write_string(value, room)
    if issubclass(kind, int):
        if kind is bool:
            return "true" if value else "false"
        if value.bit_length() > _MAX_INTEGER_BITS:
            raise _Refusal("is an integer too long for JSON. Pass it as a string.")
        return int.__repr__(value)
    if isinstance(value, dict):
        return _write_object(value, room, depth + 1)
    if value is None:
        return "null"
    if issubclass(kind, float):
        return _write_float(value)
    if isinstance(value, (list, tuple)):
        return _write_array(value, room, depth + 1)
    if isinstance(value, date | time):
        return f'"{value.isoformat()}"'
    if isinstance(value, Decimal | UUID):
        return f'"{value}"'
    if isinstance(value, Model):
        raise _Refusal(f"is a model instance ({type(value).__name__}). Pass its primary key.")
    if isinstance(value, Promise):
        raise _Refusal("is a lazy string. Pass str() of it.")
    if isinstance(value, LazyObject):
        raise _Refusal("is a lazy object. Pass its value, as with str() or int().")
    cure = "Pass a list." if isinstance(value, set | frozenset) else "Pass plain JSON data."
    raise _Refusal(f"is {_kind(value)}, which JSON cannot hold. {cure}")


def _write_string(value: str, room: int) -> str:
    if len(value) > room:
        raise _TooLarge
    if not is_storable(value):
        what = "a NUL character" if "\0" in value else "a lone surrogate"
        raise _Refusal(f"contains {what}, which PostgreSQL cannot store.")
    return encode_basestring(value)


def _write_float(value: float) -> str:
    if not math.isfinite(value):
        what = "NaN" if math.isnan(value) else "infinite"
        raise _Refusal(f"is {what}, which JSON cannot hold. Pass None or a string.")
    text = float.__repr__(value)
    # Without a decimal point, jsonb would return 6.022e23 as an integer of another value.
    return f"{Decimal(text):f}.0" if "e+" in text else text


def _write_object(value: dict[Any, object], room: int, depth: int) -> str:
    if depth > MAX_DEPTH:
        raise _too_deep()
    if isinstance(value, MultiValueDict):
        raise _Refusal(f"is {_kind(value)}, which would lose values. Pass dict(it.lists()).")
    members = []
    for key, item in value.items():
        if not issubclass(type(key), str):
            raise _Refusal(f"has the key {quote(key)}, which is not a string.")
        try:
            name = _write_string(key, room)
            member = f"{name}:{_write(item, room - len(name), depth)}"
        except _Refusal as refusal:
            refusal.path.append(key)
            raise
        if (room := room - len(member) - 1) < 0:
            raise _TooLarge
        members.append(member)
    return f"{{{','.join(members)}}}"


def _write_array(value: list[object] | tuple[object, ...], room: int, depth: int) -> str:
    if depth > MAX_DEPTH:
        raise _too_deep()
    items: list[str] = []
    try:
        for item in value:
            text = _write(item, room, depth)
            if (room := room - len(text) - 1) < 0:
                raise _TooLarge
            items.append(text)
    except _Refusal as refusal:
        refusal.path.append(len(items))
        raise
    return f"[{','.join(items)}]"


def _too_deep() -> _Refusal:
    return _Refusal(f"is nested more than {MAX_DEPTH} levels deep, or contains itself.")


def _kind(value: object) -> str:
    name = type(value).__name__
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"
