from datetime import timedelta

import pytest
from django.core import checks
from django.db import connections
from django.db.utils import load_backend

from task_coordinator.config import registry
from task_coordinator.config.conf import conf
from tests.testapp.handlers import echo

ECHO = "tests.testapp.handlers.echo"


def found():
    messages = checks.run_checks(tags=["task_coordinator"])
    return [f"{message.id.removeprefix('task_coordinator.')} {message.msg}" for message in messages]


def generator(job):
    yield


def handlers(**options):
    return {"JOB_HANDLERS": {"a": {"handle": ECHO, **options}}}


def schedules(**options):
    return {"JOB_SCHEDULES": {"s": {"method": "echo", **options}}}


def coordinator(**keys):
    return {"TASK_COORDINATOR": keys}


MISTAKES = [
    ({"JOB_HANDLERS": [ECHO]}, "E001 JOB_HANDLERS: must be a dict"),
    ({"JOB_SCHEDULES": None}, "E001 JOB_SCHEDULES: must be a dict"),
    ({"JOB_SCHEDULES": {"echo": "5s"}}, 'E001 JOB_SCHEDULES["echo"]: must be a dict'),
    ({"TASK_COORDINATOR": ({},)}, "E001 TASK_COORDINATOR: must be a dict"),
    (
        handlers(handleTimeout=ECHO),
        'E002 JOB_HANDLERS["a"]: unknown option "handleTimeout". Did you mean "handle_timeout"?',
    ),
    (handlers(max_retries=1), 'unknown option "max_retries". Did you mean "retries"?'),
    (coordinator(timeout="5s"), 'E002 TASK_COORDINATOR: unknown option "timeout". Did you mean'),
    (schedules(cron="@daily", catchUp="all"), 'E002 JOB_SCHEDULES["s"]: unknown option "catchUp"'),
    (handlers(timeout=30), 'E003 JOB_HANDLERS["a"]["timeout"]: 30 has no unit. Write "30s"'),
    (handlers(timeout="0s"), "longer than zero"),
    (handlers(retries=-1), '["retries"]: -1 is not a whole number from 0'),
    (handlers(retries=True), '["retries"]: True is not a whole number'),
    (handlers(priority=101), "from -100 to 100"),
    (handlers(backoff=5), '["backoff"]: 5 has no unit'),
    (handlers(expires="soon"), '["expires"]: "soon" is not a duration'),
    (handlers(atomic="yes"), "neither True nor False"),
    (handlers(concurrency=0), '["concurrency"]: 0 is not a whole number from 1'),
    (handlers(rate_limit=10), '["rate_limit"]: 10 is not a rate'),
    (handlers(handle=None), "None is not a function"),
    (handlers(handle=generator), "a generator would never run"),
    (handlers(handle_failure=lambda: None), "must take one argument, the job"),
    (coordinator(TIMEOUT=30), 'E003 TASK_COORDINATOR["TIMEOUT"]: 30 has no unit'),
    (coordinator(LEASE="1ms"), "the least allowed is 500ms"),
    (coordinator(POLL_INTERVAL=None), '["POLL_INTERVAL"]: None is not a duration'),
    (coordinator(NOTIFY=0), "neither True nor False"),
    (coordinator(LISTEN_DATABASE="othr"), 'not an alias in DATABASES. Did you mean "other"?'),
    (coordinator(MAX_PAYLOAD_BYTES=0), "not a whole number"),
    (coordinator(MIDDLEWARE=ECHO), "must be a list"),
    (coordinator(MIDDLEWARE=[generator]), "decorate it with @contextmanager"),
    (coordinator(MIDDLEWARE=["django.middleware.gzip.GZipMiddleware"]), "not a context manager"),
    (coordinator(RETENTION="7d"), "must be a dict"),
    (coordinator(RETENTION={"canceled": "1d"}), 'Did you mean "cancelled"?'),
    (coordinator(RETENTION={"failed": 7}), "failed: 7 has no unit"),
    (schedules(interval="99ms"), 'E003 JOB_SCHEDULES["s"]["interval"]: the least allowed is 100ms'),
    (schedules(cron="0 0 31 2 *"), 'E003 JOB_SCHEDULES["s"]["cron"]: "0 0 31 2 *" has an imposs'),
    (schedules(cron="@daily", timezone="Europe/Berln"), 'Did you mean "Europe/Berlin"?'),
    (schedules(cron="@daily", timezone="localtime"), "unknown time zone"),
    (schedules(cron="@daily", catch_up=None), "None is not a policy"),
    (schedules(cron="@daily", params={"a": {1}}), 'params["a"] is a set'),
    ({"JOB_HANDLERS": {"a:timeout": ECHO}}, 'E004 JOB_HANDLERS["a:timeout"]: ":" is kept'),
    ({"JOB_HANDLERS": {"a ": ECHO}}, "no spaces around it"),
    ({"JOB_HANDLERS": {7: ECHO}}, "E004 JOB_HANDLERS[7]: a name is text"),
    ({"JOB_SCHEDULES": {"": {"method": "echo", "cron": "@daily"}}}, "E004"),
    ({"JOB_HANDLERS": {"a": f"{ECHO}o"}}, 'E005 JOB_HANDLERS["a"]["handle"]: cannot import'),
    (handlers(backoff="shop.backoff"), "No module named 'shop'"),
    (coordinator(MIDDLEWARE=["nowhere.trace"]), 'E005 TASK_COORDINATOR["MIDDLEWARE"]'),
    ({"JOB_HANDLERS": {"a": {}}}, 'E006 JOB_HANDLERS["a"]: the option "handle" is required.'),
    (schedules(), 'E006 JOB_SCHEDULES["s"]: give one of "interval" and "cron".'),
    (schedules(interval="1s", cron="@daily"), 'give only one of "interval" and "cron".'),
    (schedules(interval="1s", timezone="UTC"), '["timezone"]: it goes only with "cron".'),
    (schedules(cron="@daily", offset="1s"), '["offset"]: it goes only with "interval".'),
    (
        schedules(method="eco", cron="@daily"),
        'is not a method in JOB_HANDLERS. Did you mean "echo"',
    ),
    ({"JOB_SCHEDULES": {"report": {"cron": "@daily"}}}, 'E007 JOB_SCHEDULES["report"]["method"]'),
    ({"JOBS_SCHEDULES": {}}, "W001 JOBS_SCHEDULES is not a setting of this app. Did you mean"),
]


@pytest.mark.parametrize(("written", "message"), MISTAKES, ids=[m[:40] for _, m in MISTAKES])
def test_each_mistake_is_one_check_that_names_its_place(settings, written, message):
    for name, value in written.items():
        setattr(settings, name, value)
    [only] = found()
    assert message in only


def test_all_mistakes_are_reported_at_once(settings):
    settings.JOB_HANDLERS = {"a": {"handle": ECHO, "retry": 1, "timeout": 5}, "b": "no.where"}
    settings.JOB_SCHEDULES = {"a": {}}
    assert [message[:4] for message in found()] == ["E002", "E003", "E005", "E006"]


def test_other_databases_are_refused(monkeypatch):
    other = load_backend("django.db.backends.dummy").DatabaseWrapper({})
    monkeypatch.setattr(connections._connections, "default", other)
    [only] = found()
    assert only.startswith('E008 DATABASES["default"]')


def test_no_setting_is_required(settings):
    del settings.JOB_HANDLERS
    assert found() == []


def test_defaults(settings):
    settings.JOB_HANDLERS = {"path": ECHO, "function": echo}
    for handler in map(registry.declared, settings.JOB_HANDLERS):
        assert (handler.handle, handler.timeout) == (echo, timedelta(minutes=30))
        assert (handler.retries, handler.priority, handler.atomic) == (0, 0, False)
    assert (conf().lease, conf().poll_interval) == (timedelta(seconds=12), timedelta(seconds=1))
    assert (conf().notify, conf().max_payload_bytes) == (True, 2**20)
    assert conf().retention == {"succeeded": timedelta(days=14), "cancelled": timedelta(days=14)}


def test_values_are_read_as_people_and_environments_write_them(settings):
    settings.TASK_COORDINATOR = {"TIMEOUT": None, "RETENTION": {"Timed_Out": "1 Week"}}
    settings.JOB_HANDLERS = {"a": {"handle": f" {ECHO} ", "retries": " 3", "backoff": "1.5 s"}}
    settings.JOB_SCHEDULES = {"a": {"cron": "@Daily", "timezone": "america/new york"}}
    assert found() == []
    handler = registry.declared("a")
    assert (handler.timeout, handler.retries) == (None, 3)
    assert handler.backoff == timedelta(seconds=1.5)
    assert conf().retention["timed-out"] == timedelta(days=7)


def test_processor_does_not_start_with_a_mistake(site):
    process = site.manage("runprocessor", "--burst", settings=schedules(cron="0 0 31 2 *"))
    assert process.returncode == 1
    assert "task_coordinator.E003" in process.output
    assert "Traceback" not in process.output
