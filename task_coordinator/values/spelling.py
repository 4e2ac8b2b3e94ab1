"""Helpers for messages that quote what a user wrote, and suggest what they meant."""

import reprlib
from collections.abc import Iterable
from difflib import get_close_matches

_LONGEST = 80


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return "a huge number" if x.bit_length() > 256 else super().repr_int(x, level)

    def repr_bytes(self, x: bytes, level: int) -> str:
        return self.repr_instance(x[:_LONGEST], level)


def quote(value: object) -> str:
    """A short rendering of any value, safe to print."""
    if isinstance(value, str):
        return f'"{_printable(value)}"'
    return _printable(_Brief().repr(value))


def suggest(word: object, names: Iterable[str]) -> str:
    """A sentence that offers the name nearest to `word`, or else lists the names."""
    by_letters = {_letters(name): name for name in names}
    if not by_letters:
        return "There are none."
    written = _letters(word[:255]) if isinstance(word, str) else ""
    if nearest := get_close_matches(written, by_letters, n=1):
        return f"Did you mean {quote(by_letters[nearest[0]])}?"
    choices = sorted(by_letters.values())
    more = ", ..." if len(choices) > 12 else "."
    return "Choose from " + ", ".join(map(quote, choices[:12])) + more


def _printable(text: str) -> str:
    text = text if len(text) <= _LONGEST else text[:_LONGEST] + "..."
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _letters(name: str) -> str:
    return name.casefold().strip().replace("_", "").replace("-", "")
