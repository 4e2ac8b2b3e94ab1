"""Input past a limit is refused before any work is spent on it."""

import tracemalloc
from functools import reduce

import pytest
from django.core.exceptions import ValidationError

from task_coordinator import every, schedule
from task_coordinator.exceptions import CoordinatorError
from task_coordinator.values.durations import parse_rate, parse_size

LONG = 30_000_000
CALLS = {
    "method": lambda value: schedule(value),
    "params": lambda value: schedule("echo", {"text": [value] * 1000}),
    "run_at": lambda value: schedule("echo", {}, value),
    "delay": lambda value: schedule("echo", delay=value),
    "priority": lambda value: schedule("echo", priority=value),
    "key": lambda value: schedule("echo", serial_key=value),
    "name": lambda value: every(value, "echo", interval="1s"),
    "cron": lambda value: every("report", "echo", cron=value),
    "timezone": lambda value: every("report", "echo", cron="@daily", timezone=value),
    "catch_up": lambda value: every("report", "echo", cron="@daily", catch_up=value),
    "rate": parse_rate,
    "size": parse_size,
}
VALUES = {
    "text": lambda: "1" * LONG,
    "bytes": lambda: b"\0" * LONG,
    "integer": lambda: 1 << LONG,
    "nested integer": lambda: [1 << LONG],
}


def refusal(call, *arguments):
    """The message, and the most memory that it took to come to it. No database is allowed."""
    tracemalloc.start()
    try:
        with pytest.raises((CoordinatorError, ValidationError)) as caught:
            call(*arguments)
        return str(caught.value), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", VALUES)
def test_huge_value_is_refused_briefly_and_never_copied(kind):
    value = VALUES[kind]()
    for name, call in CALLS.items():
        message, memory = refusal(call, value)
        assert len(message) < 1000, name
        assert memory < 3_000_000, name


def test_params_that_contain_themselves_are_refused():
    params = {"items": []}
    params["items"].append(params)
    message, memory = refusal(schedule, "echo", params)
    assert "contains itself" in message
    assert memory < 1_000_000


def test_small_params_that_expand_without_end_are_refused_at_the_limit(settings):
    settings.TASK_COORDINATOR = {"MAX_PAYLOAD_BYTES": 50_000}
    bomb = reduce(lambda inner, _: [inner] * 10, range(50), "ha")
    message, memory = refusal(schedule, "echo", {"bomb": bomb})
    assert "MAX_PAYLOAD_BYTES (50,000 bytes)" in message
    assert memory < 1_000_000
