"""Params as the admin shows them, with their secrets masked, and as it reads them back."""

from __future__ import annotations

from itertools import chain, repeat
from typing import Any

from task_coordinator.config import queues, registry
from task_coordinator.values import masking

_MISSING = object()


def masked(method: str, params: Any) -> Any:
    """A task's positional arguments go by the names of its parameters."""
    shown = masking.masked(params)
    queue = method.partition(":")[0]  # A follow-up has its original's params.
    is_handler = queue in registry.entries() and queue not in registry.task_queues()
    if is_handler or not queue.startswith(queues.PREFIX) or not isinstance(params, dict):
        return shown
    if isinstance(args := shown.get("args"), list):
        # An argument whose name cannot be found out may be a secret.
        names = chain(_parameter_names(params), repeat(None))
        shown["args"] = [
            masking.stars() if name is None or masking.is_secret(name) else value
            for name, value in zip(names, args, strict=False)
        ]
    return shown


def unmasked(edited: Any, stored: Any) -> Any:
    """Puts back the stored values that an edit left masked. Raises LookupError if there is none."""
    if isinstance(edited, dict):
        known = stored if isinstance(stored, dict) else {}
        return {key: unmasked(value, known.get(key, _MISSING)) for key, value in edited.items()}
    if isinstance(edited, list):
        # Once a list has grown or shrunk, a place in it no longer tells whose secret is meant.
        is_aligned = isinstance(stored, list) and len(stored) == len(edited)
        return [*map(unmasked, edited, stored if is_aligned else [_MISSING] * len(edited))]
    stars = masking.stars()
    if not isinstance(edited, str) or stars not in edited:
        return edited
    if (edited == stars and stored is not _MISSING) or edited == masking.masked(stored):
        return stored
    # An edited URL does not get its secret back: that could send it to another host.
    raise LookupError


def _parameter_names(params: dict[str, Any]) -> list[str]:
    if not registry.task_queues():
        return []
    # Imported late, as only a site with task queues has the Tasks framework.
    from task_coordinator.backend import calls

    return calls.parameter_names(params)
