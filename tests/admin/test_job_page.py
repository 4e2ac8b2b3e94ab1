from datetime import timedelta

import pytest
from django.utils import timezone

from task_coordinator import Scheduler, schedule
from task_coordinator.models import Attempt, Job
from task_coordinator.store.waiting import promoter
from task_coordinator.testing import run_jobs, time_out
from tests.health.rows import ago, processor
from tests.support import handler
from tests.support.factories import JobFactory

from .pages import JOBS, logged, page_of, text


def test_page_shows_each_failed_attempt_with_its_traceback(admin_client, settings, ledger):
    settings.JOB_HANDLERS = {"print": handler("fail", retries=2, backoff="0s")}
    job = schedule("print", {"times": 2})
    run_jobs(raise_errors=False)
    page = text(admin_client.get(page_of(job)))
    assert page.count("Traceback (most recent call last)") == 2
    for words in ("Attempt 2 Failed RuntimeError: Out of paper", "Attempts 3 of 3", '"times": 2'):
        assert words in page
    assert page.index("Created") < page.index("Attempt 1 failed") < page.index("Succeeded, after")


def test_long_history_has_pages(admin_client):
    job, now = JobFactory(status="failed"), timezone.now()
    Attempt.objects.bulk_create(
        Attempt(
            job=job, number=n, status="failed", error=f"No. {n}!", started_at=now, finished_at=now
        )
        for n in range(1, 31)
    )
    first = admin_client.get(page_of(job))
    assert "No. 30!" in first.text and "No. 5!" not in first.text and "?skip=25" in first.text
    assert "No. 1!" in admin_client.get(f"{page_of(job)}?skip=25").text


def test_original_and_follow_up_link_to_each_other(admin_client, settings):
    alert = "tests.testapp.handlers.nothing"
    settings.JOB_HANDLERS = {"charge": handler("nothing", handle_timeout=alert)}
    job = schedule("charge")
    time_out(job)
    page = admin_client.get(page_of(job))
    assert "may already have done its work" in text(page)
    assert page_of(follow_up := job.follow_ups.get()) in page.text
    assert page_of(job) in admin_client.get(page_of(follow_up)).text


def test_page_says_why_a_job_waits(admin_client, settings):
    settings.JOB_HANDLERS = {"echo": handler("echo"), "solo": handler("echo", concurrency=1)}

    def why(job):
        promoter.Promoter("default").advance(promoter.look("default"))
        return text(admin_client.get(page_of(job)))

    job = schedule("echo")
    assert "No live processor serves its method" in why(job)
    lease = processor("echo", "solo")
    assert "waits for its turn" in why(job)
    assert "It is due in 2" in why(schedule("echo", delay="150min"))

    JobFactory(method="solo", status="running", processor=lease)
    assert "concurrency limit of 1" in why(schedule("solo"))
    assert "It is running on" in why(JobFactory(status="running", processor=lease))
    assert "Every slot" in why(job)
    assert "Its processor has gone" in why(JobFactory(status="running", processor=1))

    first, second = (schedule("echo", serial_key="k") for _ in range(2))
    assert f'in line for the serial key "k". #{first.pk}' in why(second)
    assert f"waits for another job to end. #{job.pk}" in why(schedule("echo", after=job))
    failed = JobFactory(status="failed")
    assert f"or cancel this one. #{failed.pk}" in why(schedule("echo", after=[job, failed]))
    assert "Dependants" in why(failed)

    Scheduler().pause("echo")
    assert "Its method is paused" in why(job)


def test_secrets_are_masked_at_any_depth(admin_client):
    secrets = {"user": "ann", "Password": "s3cret", "calls": [{"api_key": {"v": "s3cret"}}]}
    job = JobFactory(status="succeeded", params=secrets, result=[secrets])
    page = admin_client.get(page_of(job)).text
    assert page.count("ann&quot;") == 2 and "s3cret" not in page


@pytest.mark.parametrize(
    "url",
    [
        "https://ann:s3cret@example.com/",
        "redis://:s3cret@s3cret@example.com:6379/0",
        "https://example.com:8443/?page=2&access_token=s3cret&to=a@example.org",
    ],
)
def test_secrets_in_urls_are_masked_in_params_results_and_errors(admin_client, url):
    job = JobFactory(status="failed", params={"to": [url]}, result=url, error=f"No answer: {url}")
    Attempt.objects.create(
        job=job, number=1, status="failed", error=f"Refused: {url}",
        started_at=job.run_at, finished_at=job.run_at,
    )  # fmt: skip
    for address in (page_of(job), JOBS):
        page = admin_client.get(address).text
        assert "example.com" in page and "s3cret" not in page


def test_large_payload_is_cut(admin_client):
    response = admin_client.get(page_of(JobFactory(params={"blob": "x" * 500_000})))
    assert "The rest is not shown" in response.text and len(response.text) < 100_000


@pytest.mark.parametrize("pk", ["404", "x", "9" * 30])
def test_missing_job_is_explained(admin_client, pk):
    assert "may have been pruned" in text(admin_client.get(f"{JOBS}{pk}/change/", follow=True))


def test_form_says_that_a_dedupe_key_has_replaced_params(admin_client):
    job = schedule("echo", {"n": 1}, dedupe_key="same")
    form = {"method": "echo", "params": '{"n": 2}', "dedupe_key": "same"}
    page = text(admin_client.post(f"{JOBS}add/", form, follow=True))
    assert f"echo #{job.pk} already has that key" in page and "run with these params" in page
    assert Job.objects.get().params == {"n": 2}


def test_form_schedules_a_job(staff):
    client = staff("view_job", "add_job")
    form = {"method": "echo", "params": ' {"n": 1} ', "delay": "10 Minutes", "priority": "0"}
    form |= {"timeout": "None", "idempotency_key": "once"}
    assert "Scheduled echo #" in text(client.post(f"{JOBS}add/", form, follow=True))
    job = Job.objects.get()
    assert (job.params, job.status, job.timeout) == ({"n": 1}, "scheduled", timedelta(0))
    assert job.run_at - job.created_at == timedelta(minutes=10)
    assert logged()[0][0] == str(job)

    assert "no job was added" in text(client.post(f"{JOBS}add/", form, follow=True))
    assert Job.objects.count() == 1


def test_form_reads_a_time_in_the_current_zone(admin_client, settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    admin_client.post(f"{JOBS}add/", {"method": "echo", "run_at": "2090-01-01T09:00"})
    assert Job.objects.get().run_at.isoformat() == "2090-01-01T00:00:00+00:00"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"method": "nope"}, "Select a valid choice"),
        ({"params": "{n: 1}"}, "This is not JSON"),
        ({"params": "[" * 5000}, "This is not JSON"),
        ({"params": "[1]"}, "dict"),
        ({"params": '{"n": NaN}'}, '["n"]'),
        ({"delay": "5"}, '5 has no unit. Write "5s"'),
        ({"delay": "5s", "run_at": f"{ago(days=-1):%Y-%m-%d}"}, "not both"),
        ({"priority": "101"}, "less than or equal to 100"),
    ],
)
def test_form_names_a_mistake(admin_client, fields, message):
    assert message in text(admin_client.post(f"{JOBS}add/", {"method": "echo", **fields}))
    assert not Job.objects.exists()
