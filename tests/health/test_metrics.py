import asyncio

import pytest
from django.db import connection
from django.urls import path
from prometheus_client import CollectorRegistry, make_asgi_app
from prometheus_client.parser import text_string_to_metric_families

from task_coordinator.metrics import JobCollector, metrics_view
from task_coordinator.models import Job
from tests.support import concurrently
from tests.support.factories import JobFactory

from .rows import ago, ended, many, processor, tally

urlpatterns = [path("metrics", metrics_view)]


def scrape(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (name.removeprefix("task_coordinator_"), *labels.values()): value
        for family in families
        for name, labels, value, *_ in family.samples
    }


@pytest.mark.urls(__name__)
def test_view_describes_the_cluster(db, client):
    many(3, run_at=ago(minutes=10)), ended("succeeded", ago(minutes=1), 2, took=4)
    JobFactory(status="running", processor=processor("echo", slots=5))
    JobFactory(method='odd"\\\nname')
    samples = scrape(client)
    assert samples["jobs", "echo", "ready"] == 3
    assert samples["jobs_capped", "echo", "ready"] == 0
    assert samples["jobs", 'odd"\\\nname', "ready"] == 1
    assert 600 <= samples["oldest_wait_seconds", "echo"] < 660
    assert samples["run_time_seconds", "echo", "0.95"] == 4
    assert [samples[name,] for name in ("processors", "slots", "slots_in_use")] == [1, 5, 1]
    assert [samples["problems", kind] for kind in ("long-wait", "blocked")] == [1, 0]


@pytest.mark.urls(__name__)
def test_counter_starts_at_zero_and_never_falls(db, client):
    key = ("jobs_ended_total", "echo", "failed")
    assert scrape(client)[key] == 0
    ended("failed", ago(minutes=1), 2)
    tally()
    Job.objects.all().delete()
    assert scrape(client)[key] == 2


def test_collector_is_registered_without_a_query():
    registry = CollectorRegistry(auto_describe=True)
    registry.register(JobCollector())
    with pytest.raises(ValueError, match="task_coordinator_jobs"):
        registry.register(JobCollector())


def test_scrape_from_a_thread_of_its_own_leaves_no_connection_open(transactional_db):
    def scrape_and_look():
        return len(list(JobCollector().collect())), connection.connection

    assert concurrently(scrape_and_look) == [(11, None)]


def test_collector_works_under_the_asgi_app_of_prometheus_client(transactional_db):
    JobFactory()
    registry, sent = CollectorRegistry(), []
    registry.register(JobCollector())

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "headers": [], "query_string": b""}
    asyncio.run(make_asgi_app(registry)(scope, receive, send))

    assert b'task_coordinator_jobs{method="echo",status="ready"} 1.0' in sent[-1]["body"]
