"""Hides secrets: values under keys that Django's debug page would hide, and those in URLs."""

from __future__ import annotations

import json
import re
from typing import Any

from django.utils.translation import gettext as _
from django.views.debug import SafeExceptionReporterFilter, get_default_exception_reporter_filter

#: A page shows this many characters of a value.
SHOWN = 50_000
# A password may hold an "@", so it reaches to the last one before the path.
_PASSWORD = re.compile(r"(://[^\s/?#:]*:)[^\s/?#]+(?=@)")
_QUERY_FIELD = re.compile(r"""([?&#]([\w.\[\]%-]+)=)[^\s&#?"'<>]+""")
_MISSING = object()


def masked(value: Any) -> Any:
    return _with_masked_urls(_filter().cleanse_setting("", value))


def masked_text(text: str) -> str:
    """Hides a URL's password, and the fields of its query whose names look secret."""
    rule = _filter()
    stars = rule.cleansed_substitute
    text = _PASSWORD.sub(lambda found: found[1] + stars, text)
    return _QUERY_FIELD.sub(
        lambda found: found[1] + stars if rule.hidden_settings.search(found[2]) else found[0], text
    )


def as_text(value: Any) -> str:
    """Masked and indented JSON, cut at a length that a page can hold."""
    parts, length = [], 0
    for part in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(masked(value)):
        parts.append(part)
        if (length := length + len(part)) > SHOWN:
            return "".join(parts)[:SHOWN] + "\n" + _("… The rest is not shown.")
    return "".join(parts)


def unmasked(edited: Any, stored: Any) -> Any:
    """Puts back the stored values that an edit left masked. Raises LookupError if there is none."""
    if isinstance(edited, dict):
        known = stored if isinstance(stored, dict) else {}
        return {key: unmasked(value, known.get(key, _MISSING)) for key, value in edited.items()}
    if isinstance(edited, list):
        # Once a list has grown or shrunk, a place in it no longer tells whose secret is meant.
        is_aligned = isinstance(stored, list) and len(stored) == len(edited)
        return [*map(unmasked, edited, stored if is_aligned else [_MISSING] * len(edited))]
    stars = _filter().cleansed_substitute
    if not isinstance(edited, str) or stars not in edited:
        return edited
    if (edited == stars and stored is not _MISSING) or edited == masked(stored):
        return stored
    # An edited URL does not get its secret back: that could send it to another host.
    if any(mask in f"={edited}" for mask in (f":{stars}@", f"={stars}")):
        raise LookupError
    return edited


def _with_masked_urls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_masked_urls(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_with_masked_urls, value)]
    return masked_text(value) if isinstance(value, str) else value


def _filter() -> SafeExceptionReporterFilter:
    configured = get_default_exception_reporter_filter()
    is_usable = isinstance(configured, SafeExceptionReporterFilter)
    return configured if is_usable else SafeExceptionReporterFilter()
