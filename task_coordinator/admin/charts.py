"""Lays out bar charts, which a template draws as SVG. Every bar links to its jobs."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from typing import Any

from django.utils.translation import gettext as _

from task_coordinator.admin import display
from task_coordinator.health.figures import Count
from task_coordinator.health.throughput import Period
from task_coordinator.values.statuses import FAILURES

FAILED = ",".join(FAILURES)
_LABELS = 6
_SHORTEST = 4


def chart(title: str, periods: list[Period], jobs_url: Callable[..., str]) -> dict[str, Any]:
    """Each series has its own scale, or a few failures would vanish beside many successes."""
    series = []
    for label, tone, statuses, counts in (
        (_("Succeeded"), "succeeded", "succeeded", [period.succeeded for period in periods]),
        (_("Failed or timed out"), "failed", FAILED, [period.failed for period in periods]),
    ):
        peak = max(counts, key=lambda count: count.value)
        bars = []
        for place, (period, count) in enumerate(zip(periods, counts, strict=True)):
            if count:
                height = max(round(100 * count.value / max(peak.value, 1)), _SHORTEST)
                since, until = period.start.isoformat(), period.end.isoformat()
                bars.append(
                    {
                        "x": place,
                        "y": 100 - height,
                        "height": height,
                        "url": jobs_url(status=statuses, since=since, until=until),
                        "title": f"{_time(period.start)}\N{EN DASH}{_time(period.end)}: {count}",
                        "is_partial": count.is_capped or period is periods[-1],
                    }
                )
        url = jobs_url(status=statuses, since=periods[0].start.isoformat())
        total = display.number(Count.sum(counts), url, is_bad=tone == "failed")
        series.append({"label": label, "tone": tone, "total": total, "peak": peak, "bars": bars})
    labels = [_time(period.start) for period in periods[:: len(periods) // _LABELS]]
    return {"title": title, "width": len(periods), "series": series, "labels": labels}


def _time(instant: datetime) -> str:
    return f"{display.local(instant):%H:%M}"
