"""Hides secrets, by one rule for the admin and for the app's log lines.

A value is secret if it goes by a name that Django's debug page would hide, or by a cookie's. The
name may be a dict's key, the first of a pair, a field of a URL's query, or a header in a text. So
are a URL's credentials and a bearer token.
"""

from __future__ import annotations

import logging
import re
from typing import Any

from django.views.debug import SafeExceptionReporterFilter, get_default_exception_reporter_filter

_NAME = r"[\w.\[\]%-]{1,100}"
# A password may hold an "@", so the credentials reach to the last one before the path.
_CREDENTIALS = re.compile(r"(?<=://)[^\s/?#]+(?=@)")
_BEARER = re.compile(r"(?<=\bBearer )[\w.~+/=-]+|(?<=\bbearer )(?=[a-z]{0,30}[A-Z0-9])[\w.~+/=-]+")
_QUOTED = re.compile(r"""b?(["'])(?P<value>(?:\\.|(?!\1).)+)""")
_REST_OF_LINE = re.compile(r"(?P<value>.+)")
_WORD = re.compile(r"""(?P<value>[^\s&#?,;)"'<>]+)""")
#: Each pattern finds a name, up to where its value begins. The first form that fits is the value's.
_NAMES_IN_TEXT = {
    # A field of a URL's query.
    re.compile(rf"[?&#](?P<name>{_NAME})="): [re.compile(r"""(?P<value>[^\s&#?"'<>]+)""")],
    # A header. Its name has a hyphen or is well known, unlike an exception's such as KeyError.
    re.compile(r"(?i)(?<![\w-])(?P<name>authorization|cookie|\w{1,50}-[\w-]{1,50}): *"): [
        _REST_OF_LINE
    ],
    # A dict's key, or the first of a pair.
    re.compile(rf"""(["'])(?P<name>{_NAME})\1: ?"""): [_QUOTED],
    re.compile(rf"""[(\[]b?(["'])(?P<name>{_NAME})\1, ?"""): [_QUOTED],
    # A connection string, or an environment variable.
    re.compile(r"(?i)(?P<name>password|secret|token)="): [_QUOTED, _WORD],
}


def stars() -> str:
    return _djangos_filter().cleansed_substitute


def is_secret(name: object) -> bool:
    if not isinstance(name, str) or not re.fullmatch(_NAME, name):
        return False
    return "cookie" in name.lower() or _djangos_filter().cleanse_setting(name, "") != ""


def masked(value: Any) -> Any:
    """A copy of JSON data."""
    return _masked(_djangos_filter().cleanse_setting("", value))


def masked_text(text: str) -> str:
    text = _BEARER.sub(lambda _: stars(), _CREDENTIALS.sub(_masked_credentials, text))
    for names, forms in _NAMES_IN_TEXT.items():
        text = _masked_values(text, names, forms)
    return text


class LogFilter(logging.Filter):
    """Masks a record's message and traceback. `exc_info` is left for error trackers."""

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if (shown := masked_text(message)) != message:
            record.msg, record.args = shown, ()
        if record.exc_info:
            traceback = logging.Formatter().formatException(record.exc_info)
            if (shown := masked_text(traceback)) != traceback:
                record.exc_text = shown  # Formatters print this, where it is set.
        return True


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        is_header = is_secret(value.get("name"))  # As in {"name": "Cookie", "value": "a=1"}.
        return {
            key: stars() if is_secret(key) or (is_header and key == "value") else _masked(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        is_pair = len(value) == 2 and is_secret(value[0])
        return [value[0], stars()] if is_pair else [*map(_masked, value)]
    return masked_text(value) if isinstance(value, str) else value


def _masked_credentials(found: re.Match[str]) -> str:
    """Without a password, the user's name is a token."""
    user, _, password = found[0].partition(":")
    return f"{user}:{stars()}" if password not in ("", "x-oauth-basic") else stars()


def _masked_values(text: str, names: re.Pattern[str], forms: list[re.Pattern[str]]) -> str:
    parts, kept_from, position = [], 0, 0
    while name := names.search(text, position):
        position = name.end()
        values = (form.match(text, position) for form in forms if is_secret(name["name"]))
        if value := next(filter(None, values), None):
            parts += [text[kept_from : value.start("value")], stars()]
            kept_from = position = value.end()
    return "".join(parts) + text[kept_from:]


def _djangos_filter() -> SafeExceptionReporterFilter:
    configured = get_default_exception_reporter_filter()
    is_usable = isinstance(configured, SafeExceptionReporterFilter)
    return configured if is_usable else SafeExceptionReporterFilter()
