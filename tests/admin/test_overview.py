import html
import re

import pytest
from django.contrib import admin
from django.urls import path

from task_coordinator import Scheduler
from task_coordinator.admin import JobAdmin, register
from task_coordinator.models import Attempt, Job, Lease, Pause
from tests.health.rows import ago, ended, many, processor, tally
from tests.support.factories import IntervalLockFactory, JobFactory

from .pages import JOBS, OVERVIEW, PROCESSORS, ROOT, SCHEDULES, logged, page_of, text


class OtherJobAdmin(JobAdmin):
    using = "other"


own_site, bare_site = admin.AdminSite(name="own"), admin.AdminSite(name="bare")
register(own_site)
bare_site.register(Job, OtherJobAdmin)
urlpatterns = [path("own/", own_site.urls), path("bare/", bare_site.urls)]


def every_page(name):
    """Addresses of all pages, on rows that have `name` wherever a user's text can be."""
    lease = processor(name, schedules=[name])
    Lease.objects.update(host=name)
    lock = IntervalLockFactory(name=name, method=name, params={name: name}, id=1234)
    fields = {"method": name, "params": {name: name, "task": name}, "serial_key": name}
    progress = {"done": 1234.5, "total": 5000, "message": name}
    running = JobFactory(status="running", processor=lease, progress=progress, **fields)
    failed = JobFactory(
        id=1_234_567, status="failed", error=name, result=name, interval_lock=lock, **fields
    )
    Attempt.objects.create(
        job=failed, number=1, status="failed", error=name, started_at=failed.run_at,
        finished_at=failed.finished_at,
    )  # fmt: skip
    JobFactory(**fields | {"method": f"tasks.{name}"})
    lists = [OVERVIEW, JOBS, f"{JOBS}?q={name}", f"{JOBS}?status={name}", SCHEDULES, PROCESSORS]
    return [*lists, f"{JOBS}act/retry/?method={name}", *map(page_of, (running, failed, lock))]


def test_users_text_stays_text_and_no_page_has_inline_code(admin_client):
    for address in every_page("<u>'\"%s{}</u>"):
        page = admin_client.get(address).text
        assert "&lt;u&gt;" in page and "<u>" not in page, address
        assert not re.search(r"<style|\sstyle=|\son[a-z]+=|<script(?![^>]*\ssrc=)", page), address


def test_pages_work_in_another_locale_and_without_time_zones(admin_client, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Kolkata"
    settings.LANGUAGE_CODE, settings.USE_THOUSAND_SEPARATOR = "de", True
    pages = "".join(text(admin_client.get(address)) for address in every_page("plain"))
    assert "plain #1234567" in pages and "5h" not in pages
    assert 'value="1234.5"' in admin_client.get(JOBS).text


def test_staff_without_permissions_sees_no_page(staff):
    client = staff()
    assert {client.get(address).status_code for address in every_page("plain")} == {403}


def test_index_lists_the_four_pages(admin_client):
    assert "Jobs Add View Overview View Processors View Schedules" in text(admin_client.get(ROOT))


def test_problems_come_first_and_lead_to_their_jobs(admin_client):
    assert "Nothing is due, and no processor is running" in text(admin_client.get(OVERVIEW))
    JobFactory()
    response = admin_client.get(OVERVIEW)
    assert text(response).index('No live processor serves "echo"') < text(response).index("Running")
    assert f"{JOBS}?method=echo&amp;status=ready" in response.text
    processor("echo")
    assert "No problems." in text(admin_client.get(OVERVIEW))


def test_latest_failures_are_shown_with_their_errors(admin_client):
    ended("failed", ago(days=2), error="Long ago"), ended("timed-out", ago(hours=2), error="Slow")
    page = text(admin_client.get(OVERVIEW))
    assert "Timed out Slow Ended 2h" in page and "Long ago" not in page


def test_every_number_links_to_just_so_many_jobs(admin_client):
    for count, status in enumerate(["running", "ready", "scheduled", "blocked"], start=1):
        many(count, status=status)
    ended("succeeded", ago(minutes=30), 5), ended("succeeded", ago(hours=3), 6)
    ended("failed", ago(minutes=20), 7), ended("timed-out", ago(hours=5), 8, method="other")
    tally()
    ended("succeeded", ago(seconds=1), 9)
    page = admin_client.get(OVERVIEW).text
    pattern = r'href="(/admin/task_coordinator/job/\?[^"]*)"[^>]*>(?:<strong>|<title>\S+ )?(\d+)<'
    links = {html.unescape(url): int(number) for url, number in re.findall(pattern, page)}
    assert set(links.values()) >= {*range(10), 14, 15, 20}
    for url, number in links.items():
        assert admin_client.get(url).context["cl"].result_count == number, url


def test_method_is_paused_and_resumed_with_its_own_permission(staff):
    onlooker, operator = staff("view_job", "change_job"), staff("view_job", "pause_method")
    pause, resume = (f"{OVERVIEW}act/{name}/" for name in ("pause", "resume"))
    assert 'name="method"' not in onlooker.get(OVERVIEW).text
    assert onlooker.post(pause, {"method": "echo"}).status_code == 403
    assert operator.get(f"{pause}?method=echo").status_code == 405
    assert "is not a method" in text(operator.post(pause, {"method": "eco"}, follow=True))
    assert not Pause.objects.exists()

    assert "echo Paused" in text(operator.post(pause, {"method": "echo"}, follow=True))
    operator.post(resume, {"method": "echo"})
    assert not Pause.objects.exists()
    assert [name for name, _ in logged()] == ["echo", "echo"]
    assert operator.get("/admin/").status_code == 200


def test_processors_show_their_slots_and_whether_they_are_live(admin_client):
    assert "No processor is running" in text(admin_client.get(PROCESSORS))
    JobFactory(status="running", processor=processor("echo", "echo:timeout", slots=4))
    assert re.search(r"Live 1 of 4 .* ago echo\b(?!,)", text(admin_client.get(PROCESSORS)))
    Lease.objects.update(expires_at=ago(seconds=1), process_started=0)
    assert "Gone" in text(admin_client.get(PROCESSORS))


@pytest.mark.django_db(databases=["default", "other"])
@pytest.mark.urls(__name__)
def test_admins_work_on_a_site_of_ones_own_and_on_another_database(admin_client):
    assert "/own/task_coordinator/job/?" in admin_client.get("/own/task_coordinator/overview/").text
    job = Scheduler("other").schedule("echo")
    done = admin_client.post(f"/bare/task_coordinator/job/act/cancel/?ids={job.pk}", follow=True)
    assert f"echo #{job.pk} Cancelled" in text(done)
