import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from task_coordinator.db import batching, clock, database
from task_coordinator.health import throughput
from task_coordinator.health.figures import Count
from task_coordinator.health.report import report
from task_coordinator.models import Job, Tally
from task_coordinator.store.stats import tallies
from task_coordinator.store.stats.tallies import HOUR, MINUTE
from tests.support import concurrently, wait_until

from .rows import ago, ended, tally

pytestmark = pytest.mark.django_db


def charted(span):
    periods = report("default").throughput.periods(span)
    return [(p.succeeded.value, p.failed.value) for p in periods if p.succeeded or p.failed]


def test_charts_are_the_same_before_and_after_tallying_and_outlive_the_jobs():
    ended("succeeded", ago(days=2))
    ended("succeeded", ago(hours=5), 2)
    ended("succeeded", at := ago(minutes=20), 3)
    ended("failed", at), ended("timed-out", at, method="other"), ended("cancelled", at)
    for step in (lambda: None, tally, tally, Job.objects.all().delete):
        step()
        assert (charted(MINUTE), charted(HOUR)) == ([(3, 2)], [(2, 0), (3, 2)])


def test_job_that_has_just_ended_is_charted_at_once_and_tallied_later():
    ended("succeeded", ago(seconds=0))
    assert tally() == 0 and charted(MINUTE) == [(1, 0)]
    with clock.running_ahead(2 * tallies.SETTLING):
        assert tally() == 1 and charted(MINUTE) == [(1, 0)]


def test_flood_is_counted_exactly_in_small_slices(monkeypatch):
    monkeypatch.setattr(batching, "TALLIED_ROWS", 10)
    start = tallies.floor(ago(minutes=5), MINUTE)
    for n in range(30):
        ended("succeeded", start + n * MINUTE / 30, 2)
    ended("succeeded", start + MINUTE, 25)
    assert tally() > 6
    assert charted(MINUTE) == [(60, 0), (25, 0)]


def test_processors_that_race_count_each_job_once(transactional_db):
    for minutes in range(1, 21):
        ended("succeeded", ago(minutes=minutes), 3)
    concurrently(*[tally] * 4)
    assert throughput.totals("default") == [("echo", "succeeded", 60)]


def test_nothing_is_written_when_idle():
    ended("succeeded", ago(minutes=5))
    tally()
    with CaptureQueriesContext(connection) as queries:
        tally()
    assert {query["sql"].split()[0] for query in queries} == {"SELECT", "WITH"}
    assert len(queries) <= 6


def test_old_tallies_are_pruned_and_totals_kept():
    ended("succeeded", ago(minutes=5))
    tally()
    with clock.running_ahead(48 * HOUR):
        ended("succeeded", database("default").now() - MINUTE)
        tally()
    assert sorted(Tally.objects.values_list("span", "jobs")) == [(0, 2), (60, 1), (3600, 1)]


def test_tail_that_is_too_long_to_count_is_marked(monkeypatch):
    monkeypatch.setattr(throughput, "TAIL", 5)
    ended("succeeded", ago(minutes=2), 8)
    assert report("default").methods[0].succeeded_last_hour == Count(5, is_capped=True)
    tally()
    assert report("default").methods[0].succeeded_last_hour == Count(8)


def test_processor_keeps_the_tallies(site):
    ended("failed", ago(minutes=3), 4)
    site.start("--processes", "1")
    wait_until(lambda: throughput.totals("default") == [("echo", "failed", 4)])
