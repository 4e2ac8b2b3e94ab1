"""Turns the app's statements and parameters into what psycopg takes.

`for_rows` makes one statement of an UPDATE that is written for one row. Each parameter becomes
a collection, in which a row looks its own value up by its id: numbers by binary search in the
sorted ids, and the rest in a JSON object. A join would be simpler, but could be planned badly.
"""

import json
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any

from task_coordinator.db import batching, clock
from task_coordinator.db.base import Params, with_placeholders

_TYPED_PARAMETER = re.compile(r"(?<!:):(\w+)::(\w+)")
_ARRAYS = frozenset({list, set, dict})
#: A jsonb value holds 256 MB, and takes more room than its text.
_LARGEST_JSON = 2**24


@lru_cache(maxsize=1024)
def translate(statement: str, is_clock_ahead: bool) -> str:
    if is_clock_ahead:
        statement = statement.replace("statement_timestamp()", ":now::timestamptz")
    return with_placeholders(statement)


def adapt(params: Params) -> Params:
    adapted = {name: _array([*v]) if type(v) in _ARRAYS else v for name, v in params.items()}
    adapted["batch"] = batching.ROWS
    if clock.ahead:
        adapted["now"] = clock.local_now()
    return adapted


def for_rows(update: str, rows: Sequence[Params]) -> tuple[str, Params] | None:
    """One statement for them all, or None if too large. Its parameters start with "each_"."""
    if len(rows) == 1:  # The commonest case. It makes a round 10% quicker.
        return _for_one_row(update), {f"each_{name}": value for name, value in rows[0].items()}
    params = _collections(update, rows)
    return None if params is None else (_for_many_rows(update), params)


@cache
def _for_one_row(update: str) -> str:
    statement = _TYPED_PARAMETER.sub(r":each_\1::\2", update)
    return statement.replace("id = :id", "id = :each_id::bigint")


@cache
def _for_many_rows(update: str) -> str:
    def look_up(parameter: re.Match[str]) -> str:
        name, kind = f":each_{parameter[1]}", parameter[2]
        if kind == "bigint":
            return f"({name}::bigint[])[width_bucket(id, :each_id::bigint[])]"
        if kind == "jsonb":
            return f"({name}::jsonb -> id::text)"
        return f"({name}::jsonb ->> id::text)::{kind}"

    statement = _TYPED_PARAMETER.sub(look_up, update)
    return statement.replace("id = :id", "id = ANY(:each_id::bigint[])")


def _collections(update: str, rows: Sequence[Params]) -> Params | None:
    rows = sorted(rows, key=itemgetter("id"))
    ids = [*map(itemgetter("id"), rows)]
    params: Params = {"each_id": _array(ids)}
    for name, kind in _parameters(update).items():
        values = [*map(itemgetter(name), rows)]
        if kind == "bigint":
            params[f"each_{name}"] = _array(values)
            continue
        texts = {
            pk: value if kind == "jsonb" else json.dumps(str(value))
            for pk, value in zip(ids, values, strict=True)
            if value is not None
        }
        if sum(map(len, texts.values())) > _LARGEST_JSON:
            return None
        members = ",".join([f'"{pk}":{text}' for pk, text in texts.items()])
        params[f"each_{name}"] = f"{{{members}}}" if members else None
    return params


@cache
def in_one_round_trip(update: str, statement: str) -> str:
    """Every row ends with the update's totals. If `statement` has no row, one of NULLs does."""
    return f"""WITH updated(flag) AS ({update}), returned AS ({statement})
        SELECT returned.*, totals.*
        FROM (SELECT count(*), COALESCE(bool_or(flag), false) FROM updated) AS totals
        LEFT JOIN returned ON true"""


@cache
def _parameters(update: str) -> dict[str, str]:
    return dict(_TYPED_PARAMETER.findall(update))


def _array(values: list[Any]) -> Any:
    if values and isinstance(values[0], str):
        return values
    # With psycopg's own adapter for lists, a drain of prefetched jobs is 60% slower.
    return f"{{{json.dumps(values)[1:-1]}}}"
