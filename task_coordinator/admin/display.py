"""Small pieces of HTML. Everything that passes through is escaped."""

from __future__ import annotations

import json
from datetime import datetime
from typing import Any

from django.conf import settings
from django.utils import dateformat, timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from task_coordinator.health.figures import Count, roughly
from task_coordinator.values import instants, masking
from task_coordinator.values.statuses import Status

#: A page shows this many characters of a value.
_SHOWN = 50_000
NOTHING = SafeString('<span class="tc-none">&ndash;</span>')


def link(url: str, text: object, tone: str = "") -> SafeString:
    if not url:
        return format_html("{}", text)
    return format_html('<a href="{}" class="{}">{}</a>', url, tone, text)


def badge(tone: str, text: object = None) -> SafeString:
    """`tone` is a status, which is also the text unless there is another."""
    text = text or dict(Status.choices).get(tone, tone)
    return format_html('<span class="tc-badge tc-{}">{}</span>', tone, text)


def number(count: Count, url: str, is_bad: bool = False) -> SafeString:
    tone = "tc-none" if not count else "tc-bad" if is_bad else ""
    if not count.is_capped:
        return link(url, count, tone)
    title = _("At least this many: counting stopped here.")
    return link(url, format_html('<span title="{}">{}</span>', title, count), tone)


def local(instant: datetime) -> datetime:
    zone = timezone.get_current_timezone() if settings.USE_TZ else timezone.get_default_timezone()
    return instants.aware(instant).astimezone(zone)


def exactly(instant: datetime) -> str:
    shown = local(instant)
    fraction = f".{shown.microsecond // 1000:03}" if shown.microsecond else ""
    return f"{shown:%Y-%m-%d %H:%M:%S}{fraction} {shown:%Z}"


def with_weekday(instant: datetime) -> str:
    return f"{dateformat.format(local(instant), 'D')} {exactly(instant)}"


def to_the_minute(instant: datetime) -> str:
    return dateformat.format(local(instant), "M j, H:i")


def relative(instant: datetime | None, now: datetime) -> SafeString:
    if instant is None:
        return NOTHING
    ahead = instants.aware(instant) - now
    words = _("in %(time)s") if ahead.total_seconds() > 0 else _("%(time)s ago")
    return format_html(
        '<time datetime="{}" title="{}">{}</time>',
        instants.aware(instant).isoformat(),
        exactly(instant),
        words % {"time": roughly(abs(ahead))},
    )


def meter(done: float, total: float | None, text: object) -> SafeString:
    amount = format_html(' value="{}" max="{}"', min(done, total), total) if total else ""
    return format_html('<span class="tc-meter"><progress{}></progress> {}</span>', amount, text)


def progress(report: Any) -> SafeString:
    """What `job.set_progress` stored."""
    if not isinstance(report, dict) or not isinstance(done := report.get("done"), int | float):
        return SafeString()
    total = report.get("total")
    amount = f"{min(int(100 * done / total), 100)}%" if total else str(Count(int(done)))
    return meter(done, total, masking.masked_text(f"{amount} {report.get('message', '')}"))


def payload(masked: Any) -> SafeString:
    return format_html('<pre class="tc-text" tabindex="0">{}</pre>', _as_text(masked))


def _as_text(value: Any) -> str:
    """Indented JSON, cut at a length that a page can hold."""
    parts, length = [], 0
    for part in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(value):
        parts.append(part)
        if (length := length + len(part)) > _SHOWN:
            return "".join(parts)[:_SHOWN] + "\n" + _("… The rest is not shown.")
    return "".join(parts)


def gist(error: str) -> str:
    """The line of an error that says most: the exception that ends a traceback, or the first."""
    lines = error.strip().splitlines() or [""]
    telling = lines[0]
    if telling.startswith("Traceback"):
        frames = [n for n, line in enumerate(lines) if line.startswith("  File ")] or [0]
        telling = next((line for line in lines[frames[-1] + 1 :] if line[:1].strip()), lines[-1])
    return masking.masked_text(telling)
