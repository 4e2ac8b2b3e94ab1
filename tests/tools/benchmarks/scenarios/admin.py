"""How long the admin, `jobstatus` and the metrics take on 5M finished and 1M waiting jobs."""

import io
import statistics
import time
from functools import partial

from django.contrib.auth import get_user_model
from django.core.management import call_command
from django.test import Client

import task_coordinator
from tests import settings as startproject

from ..loader import load_jobs
from ..scenario import Scenario, Trial, at_most
from ..systems.base import query
from ..systems.coordinator import Ours

METHODS, SCHEDULES, REQUESTS = 20, 100, 3
ROOT = "/admin/task_coordinator/"
# Half of all jobs are of the first method.
METHOD = f"'work' || COALESCE(NULLIF(mod(n, 2) * mod(n / 2, {METHODS}), 0)::text, '')"
# One job in a thousand has 100 kB of params, too varied to be compressed.
PARAMS = """CASE WHEN mod(n, 1000) > 0 THEN jsonb_build_object('n', n) ELSE jsonb_build_object(
    'blob', (SELECT string_agg(md5(i::text), '') FROM generate_series(1, 3000) AS i)) END"""


def history_and_backlog(scale):
    schedules = [task_coordinator.every(f"s{n}", "work", cron="@daily") for n in range(SCHEDULES)]

    def load(count, status, **columns):
        load_jobs(round(count * scale), status, **{"method": METHOD, "params": PARAMS, **columns})

    def ended(apart):
        at = f"now() - n * interval '{apart}'"
        start = f"{at} - interval '1 s'"
        return {"created_at": start, "run_at": start, "started_at": start, "finished_at": at}

    key = "CASE WHEN mod(n, 10) = {} THEN {} END".format
    keys = {"idempotency_key": key(0, "'order-' || n"), "serial_key": key(1, "'crowded'")}
    load(4_700_000, "succeeded", **ended("20 ms"), **keys)
    load(200_000, "failed", **ended("500 ms"))
    runs = {"interval_lock_id": f"{schedules[0].pk} + mod(n, {SCHEDULES})", "method": "'work'"}
    load(100_000, "succeeded", **ended("1 s"), **runs, tick="now() - n * interval '1 s'")
    load(400_000, "scheduled")
    load(100_000, "blocked", serial_key="'crowded'", turn="'waiting'")
    load(500_000, "ready", priority="mod(n, 7) - 3")


def addresses():
    job = task_coordinator.schedule("work", {"n": 0})
    [(schedule,)] = query("SELECT min(id) FROM task_coordinator_intervallock")
    statuses = ["ready", "scheduled", "blocked", "running", "succeeded", "failed,timed-out"]
    filters = [
        *(
            f"status={status}{more}"
            for status in statuses
            for more in ("", "&method=work", "&p=20")
        ),
        *("method=work", "method=work7&p=20", "since=1h", "since=7d&p=20", "since=9h&until=8h"),
        *(f"schedule={schedule}", f"schedule={schedule}&status=failed"),
    ]
    searches = [job.pk, "order-5000", "crowded", "crowded&status=failed", "missing", "work3"]
    pages = ["job/", "job/add/", f"job/{job.pk}/change/", "job/-1/change/", "lease/"]
    pages += ["intervallock/", f"intervallock/{schedule}/change/"]
    pages += [f"job/act/{action}/" for action in ("retry", "run", "cancel", "delete")]
    return {
        "overview": [f"{ROOT}overview/"],
        "pages": [ROOT + page for page in pages],
        "filters": [f"{ROOT}job/?{text}" for text in filters],
        "searches": [f"{ROOT}job/?q={text}" for text in searches],
        "metrics": ["/metrics"],
    }


def milliseconds(call):
    def once():
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1000

    return statistics.median(once() for _ in range(REQUESTS))


def slowest_answers(system, jobs):
    """For each kind of page, the median time of its slowest one, from request to rendered text."""
    from task_coordinator.store.stats import tallies

    # A running processor would have done this.
    for _ in tallies.catch_up("default"):
        pass
    staff = {"is_staff": True, "is_superuser": True}
    client = Client(SERVER_NAME="localhost")
    client.force_login(get_user_model().objects.get_or_create(username="on-call", **staff)[0])

    def fetch(address):
        assert (code := client.get(address).status_code) == 200, f"{address} answered {code}"

    figures = {
        kind: max(milliseconds(partial(fetch, address)) for address in group)
        for kind, group in addresses().items()
    }
    jobstatus = partial(call_command, "jobstatus", stdout=io.StringIO())
    return figures | {"jobstatus": milliseconds(jobstatus)}


SITE = {
    **{name: getattr(startproject, name) for name in ("ALLOWED_HOSTS", "MIDDLEWARE", "TEMPLATES")},
    "INSTALLED_APPS": [app for app in startproject.INSTALLED_APPS if app != "tests.testapp"],
    "ROOT_URLCONF": "tests.tools.benchmarks.project.urls",
    "STATIC_URL": "static/",
}
SYSTEM = Ours(methods=METHODS, extra_settings=SITE, prepare_table=history_and_backlog)
TRIAL = Trial(SYSTEM, slowest_answers, 1)

SCENARIOS = [
    Scenario(
        f"admin-{figure}",
        f"{title}, on 6M jobs",
        TRIAL,
        must=at_most(300),
        unit="ms",
        figure=figure,
    )
    for figure, title in {
        "overview": "The admin's overview",
        "filters": "The slowest filter of the admin's jobs",
        "searches": "The slowest search of the admin's jobs",
        "pages": "The slowest other page of the admin",
        "jobstatus": "`jobstatus`, once Django has started",
        "metrics": "The metrics view",
    }.items()
]
