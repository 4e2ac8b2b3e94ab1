"""Hides values under keys that look secret, by the rule of Django's debug page."""

from __future__ import annotations

import json
from typing import Any

from django.utils.translation import gettext as _
from django.views.debug import SafeExceptionReporterFilter, get_default_exception_reporter_filter

#: A page shows this many characters of a value.
SHOWN = 50_000


def masked(value: Any) -> Any:
    return _filter().cleanse_setting("", value)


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
    if edited == _filter().cleansed_substitute:
        if stored is None:
            raise LookupError
        return stored
    if edited == masked(stored):
        return stored
    if isinstance(edited, dict):
        known = stored if isinstance(stored, dict) else {}
        return {key: unmasked(value, known.get(key)) for key, value in edited.items()}
    if isinstance(edited, list):
        # Once a list has grown or shrunk, a place in it no longer tells whose secret is meant.
        is_aligned = isinstance(stored, list) and len(stored) == len(edited)
        return [unmasked(item, stored[n] if is_aligned else None) for n, item in enumerate(edited)]
    return edited


def _filter() -> SafeExceptionReporterFilter:
    configured = get_default_exception_reporter_filter()
    is_usable = isinstance(configured, SafeExceptionReporterFilter)
    return configured if is_usable else SafeExceptionReporterFilter()
