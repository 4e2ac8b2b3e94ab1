"""Prometheus metrics, exposed only where a site routes the view or registers the collector."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.http import HttpRequest, HttpResponse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from task_coordinator.values.durations import Duration, parse_duration

try:
    from prometheus_client import CollectorRegistry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.exposition import choose_encoder
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ImproperlyConfigured(
        'The metrics need prometheus-client. Install "django-task-coordinator[metrics]".'
    ) from error

_PREFIX = "task_coordinator_"
_GAUGES = {
    "jobs": ("Jobs in a status. A lower bound where jobs_capped is 1.", "method", "status"),
    "jobs_capped": ("1 if counting stopped before the last job.", "method", "status"),
    "oldest_wait_seconds": ("How long the oldest due job has waited.", "method"),
    "run_time_seconds": ("Run times of the latest successes.", "method", "quantile"),
    "method_paused": ("1 if the method is paused.", "method"),
    "method_processors": ("Live processors that serve the method.", "method"),
    "processors": ("Live processors.",),
    "slots": ("Slots of the live processors.",),
    "slots_in_use": ("Slots that are running a job.",),
    "problems": ("Problems that jobstatus reports.", "kind"),
}


class JobCollector(Collector):
    """Describes the whole cluster, so one scrape of one process is enough."""

    def __init__(self, using: str | None = None, max_wait: Duration | None = None) -> None:
        self._using = using
        self._max_wait = None if max_wait is None else parse_duration(max_wait)

    def describe(self) -> Iterator[Metric]:
        """Without this, registering the collector would query the database."""
        yield from _gauges().values()
        yield _ended()

    def collect(self) -> Iterator[Metric]:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return self._collect(close=False)
        # prometheus-client's ASGI app collects on the event loop, where Django forbids queries.
        with ThreadPoolExecutor(1) as thread:
            return iter(thread.submit(list, self._collect(close=True)).result())

    def _collect(self, close: bool) -> Iterator[Metric]:
        # Imported late, so that a site can register the collector before its models are loaded.
        from task_coordinator.health import problems, report, throughput
        from task_coordinator.scheduler import Scheduler
        from task_coordinator.store.stats import tallies

        using = Scheduler(self._using).database
        max_wait = report.MAX_WAIT if self._max_wait is None else self._max_wait
        try:
            state = report.report(using, max_wait)
            totals = {(name, status): jobs for name, status, jobs in throughput.totals(using)}
        finally:
            # An exporter's own threads see no request, whose end would do this.
            if close:
                connections[using].close()
            elif not connections[using].in_atomic_block:
                connections[using].close_if_unusable_or_obsolete()
        gauges, ended = _gauges(), _ended()

        def put(name: str, value: float | timedelta, *labels: str) -> None:
            number = value.total_seconds() if isinstance(value, timedelta) else float(value)
            gauges[name].add_metric(labels, number)

        for method in state.methods:
            for status, count in method.jobs.items():
                put("jobs", count.value, method.name, status)
                put("jobs_capped", count.is_capped, method.name, status)
            put("oldest_wait_seconds", method.oldest_wait or 0, method.name)
            put("method_paused", method.is_paused, method.name)
            put("method_processors", method.processors, method.name)
            for quantile in (0.5, 0.95) if method.run_times else ():
                put("run_time_seconds", method.run_time(quantile) or 0, method.name, str(quantile))
            # A counter must be seen at zero, or increase() misses the first failure.
            for status in tallies.COUNTED:
                totals.setdefault((method.name, status), 0)
        put("processors", len(state.processors))
        put("slots", sum(processor.lease.slots for processor in state.processors))
        put("slots_in_use", sum(processor.slots_in_use for processor in state.processors))
        found = Counter(problem.kind for problem in state.problems)
        for kind in problems.KINDS:
            put("problems", found[kind], kind)
        for labels, jobs in sorted(totals.items()):
            ended.add_metric(labels, jobs)
        yield from gauges.values()
        yield ended


@require_safe
@never_cache
def metrics_view(
    request: HttpRequest, using: str | None = None, max_wait: Duration | None = None
) -> HttpResponse:
    """It asks for no login. Route it where only Prometheus can reach it, or wrap it."""
    registry = CollectorRegistry()
    registry.register(JobCollector(using, max_wait))
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return HttpResponse(encode(registry), content_type=content_type)


def _gauges() -> dict[str, GaugeMetricFamily]:
    return {
        name: GaugeMetricFamily(_PREFIX + name, text, labels=labels)
        for name, (text, *labels) in _GAUGES.items()
    }


def _ended() -> CounterMetricFamily:
    text = "Jobs that have ended, as the processors have tallied them."
    return CounterMetricFamily(f"{_PREFIX}jobs_ended", text, labels=["method", "status"])
