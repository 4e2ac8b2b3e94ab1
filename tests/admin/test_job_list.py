import re
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils.http import urlencode

from task_coordinator import schedule
from task_coordinator.admin import job_list
from task_coordinator.health import selection
from task_coordinator.models import Job
from tests.health.rows import ago, ended, many
from tests.support.factories import IntervalLockFactory, JobFactory

from .pages import JOBS, listed, text


def test_unfiltered_list_shows_the_newest_first(admin_client):
    jobs = [JobFactory(status=status) for status in selection.STATUSES]
    assert listed(admin_client) == [job.pk for job in reversed(jobs)]
    assert "8 jobs" in text(admin_client.get(JOBS))


def test_each_status_has_its_filter(admin_client):
    jobs = {status: JobFactory(status=status).pk for status in selection.STATUSES}
    for status, pk in jobs.items():
        assert listed(admin_client, f"status={status}") == [pk]
    assert listed(admin_client, "status=Timed Out, failed") == [jobs["timed-out"], jobs["failed"]]
    assert listed(admin_client, "status__exact=failed") == [jobs["failed"]]


def test_ended_jobs_of_all_methods_are_merged_by_their_end(admin_client):
    jobs = [
        ended(("failed", "timed-out")[n % 2], ago(minutes=n), method=f"m{n % 3}")[0].pk
        for n in range(70)
    ]
    assert listed(admin_client, "status=failed,timed-out") == jobs[:50]
    assert listed(admin_client, "status=failed,timed-out&p=2") == jobs[50:]
    assert listed(admin_client, "method=m1") == jobs[1::3]
    assert listed(admin_client, "since=150s") == jobs[:3]
    between = {"since": ago(seconds=270).isoformat(), "until": ago(seconds=90).isoformat()}
    assert listed(admin_client, urlencode(between)) == jobs[2:5]


def test_pages_neither_repeat_nor_miss_jobs_that_ended_together(admin_client):
    jobs = ended("cancelled", ago(minutes=1), 120)
    # Rows lie in the table in any order.
    Job.objects.filter(pk__lt=jobs[60].pk).update(method="other")
    Job.objects.filter(method="other").update(method="echo")
    pages = [pk for page in (1, 2, 3) for pk in listed(admin_client, f"status=cancelled&p={page}")]
    assert sorted(pages) == [job.pk for job in jobs]


def test_waiting_jobs_come_in_the_order_in_which_they_will_run(admin_client):
    later, sooner = (JobFactory(status="scheduled", run_at=ago(hours=-n)) for n in (2, 1))
    young, old = (JobFactory(method=f"m{n}", run_at=ago(hours=n)) for n in (1, 2))
    urgent = JobFactory(priority=5)
    assert listed(admin_client, "status=ready") == [urgent.pk, old.pk, young.pk]
    assert listed(admin_client, "status=scheduled") == [sooner.pk, later.pk]
    assert listed(admin_client, "method=echo") == [urgent.pk, sooner.pk, later.pk]


def test_runs_of_a_schedule_can_be_filtered_further(admin_client):
    lock = IntervalLockFactory()
    runs = [
        JobFactory(interval_lock=lock, tick=ago(minutes=n), status=status).pk
        for n, status in enumerate(["ready", "failed", "succeeded"])
    ]
    JobFactory(status="failed")
    assert listed(admin_client, f"schedule={lock.pk}") == runs
    assert listed(admin_client, f"schedule={lock.pk}&status=failed") == runs[1:2]


def test_search_finds_ids_keys_and_methods_as_people_type_them(admin_client):
    plain, other = JobFactory(), JobFactory(method="other")
    keyed = [
        JobFactory(**{f"{kind}_key": "order 7"}) for kind in ("idempotency", "dedupe", "serial")
    ]
    done = JobFactory(serial_key="order 7", status="succeeded")
    for typed in (f"{plain.pk}", f" #{plain.pk} ", f"echo #{plain.pk}"):
        assert listed(admin_client, urlencode({"q": typed})) == [plain.pk]
    assert listed(admin_client, "q=order 7") == [job.pk for job in (*keyed, done)]
    assert listed(admin_client, "q=order 7&status=succeeded") == [done.pk]
    assert other.pk not in (found := listed(admin_client, "q=ECHO")) and len(found) == 5
    assert listed(admin_client, f"q={'9' * 40}") == listed(admin_client, "q=%25'") == []


def test_search_in_a_crowded_key_stops_and_says_so(admin_client, monkeypatch):
    monkeypatch.setattr(selection, "CAP", 5)
    [failed] = ended("failed", ago(hours=2), serial_key="k")
    ended("succeeded", ago(minutes=1), 6, serial_key="k")
    assert "too many to search them all" in text(admin_client.get(f"{JOBS}?q=k&status=failed"))
    assert listed(admin_client, "q=k&status=failed&until=1h") == [failed.pk]


def test_dependencies_and_dependants_can_be_listed(admin_client):
    parent, _ = schedule("echo"), schedule("echo")
    child = schedule("echo", after=parent)
    assert listed(admin_client, f"after={parent.pk}") == [child.pk]
    assert listed(admin_client, f"before={child.pk}") == [parent.pk]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("status=faild", 'Did you mean "failed"?'),
        ("params__password__startswith=a", "is not a filter"),
        ("since=yesterday", "neither a time"),
        ("until=2030-13-45 10:00", "neither a time"),
        ("schedule=x", "is not an id"),
        ("q=%00", "has a character"),
    ],
)
def test_mistake_in_a_filter_is_named_and_selects_nothing(admin_client, query, message):
    JobFactory()
    response = admin_client.get(f"{JOBS}?{query}")
    assert message in text(response)
    assert not response.context["cl"].result_list


def test_capped_count_is_marked(admin_client, monkeypatch):
    monkeypatch.setattr(selection, "CAP", 70)
    monkeypatch.setattr(job_list, "REACH", 60)
    many(80)
    page = text(admin_client.get(f"{JOBS}?status=ready&p=99"))
    assert "Select all 70+ jobs" in page
    assert "70+ jobs · Pages show the first 60." in page


def test_list_shows_progress_and_the_gist_of_an_error(admin_client):
    JobFactory(status="running", progress={"done": 1.5, "total": 6, "message": "Resizing"})
    error = 'Traceback (most recent call last):\n  File "a.py"\n    f()\nKeyError: 7\nA note'
    JobFactory(status="failed", error=error, started_at=ago(seconds=0) - timedelta(minutes=2))
    response = admin_client.get(JOBS)
    assert '<progress value="1.5" max="6">' in response.text
    assert "25% Resizing" in text(response)
    assert "Failed KeyError: 7 1" in text(response)


def test_task_is_named_by_its_function_and_no_payload_is_loaded(admin_client):
    JobFactory(method="tasks.default", params={"task": "shop.tasks.resize"}, status="succeeded")
    with CaptureQueriesContext(connection) as queries:
        assert "shop.tasks.resize #" in text(admin_client.get(JOBS))
    assert not [q for q in queries if re.search(r'\."(params|result)"(,| FROM)(?! \')', q["sql"])]


def test_dependants_are_capped_and_take_other_filters(admin_client, monkeypatch):
    parent, other = JobFactory(), JobFactory()
    children = [schedule("echo", after=parent, serial_key=f"key{n}").pk for n in range(3)]
    schedule("echo", after=other, serial_key="key0")
    last = schedule("echo", after=[children[1], other])
    assert listed(admin_client, f"after={parent.pk}&q=key0") == children[:1]
    assert listed(admin_client, f"after={parent.pk}&before={last.pk}") == children[1:2]
    assert listed(admin_client, f"after={parent.pk}&status=failed") == []

    monkeypatch.setattr(selection, "CAP", 2)
    assert str(admin_client.get(f"{JOBS}?after={parent.pk}").context["cl"].count) == "2+"
    assert selection.Selection("default", after=parent.pk).walk(0, last.pk, 10) == children
