"""The admin in Chromium, under a strict content security policy.

SCREENSHOTS=folder keeps a picture of every page: light and dark, narrow and wide, empty and busy.
"""

import itertools
import os
import re
import shutil
from pathlib import Path

import pytest

from task_coordinator.admin import job_actions
from task_coordinator.models import IntervalLock, Job, Pause
from tests.health.rows import many
from tests.support import handler, wait_for_status
from tests.support.factories import JobFactory

from . import scene
from .pages import JOBS, OVERVIEW, PROCESSORS, SCHEDULES, page_of

pytestmark = [pytest.mark.browser, pytest.mark.postgres, pytest.mark.timeout(300)]

WIDTHS = {"narrow": 390, "wide": 1440}


def strict_policy(get_response):
    def add_header(request):
        response = get_response(request)
        response["Content-Security-Policy"] = "default-src 'self'"
        return response

    return add_header


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "Install Chromium, or set CHROMIUM to its path."
    with pytest.MonkeyPatch.context() as patch, sync_playwright() as playwright:
        # Playwright keeps an event loop on this thread, though nothing here is async.
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(live_server, transactional_db, settings, admin_client, browser):
    """Logged in. A script error, a breach of the policy or a missing file fails the test."""
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.strict_policy"]
    live_server.thread.httpd.application.application.load_middleware()
    with browser.new_context(base_url=live_server.url, bypass_csp=False) as context:
        session = admin_client.cookies["sessionid"].value
        context.add_cookies([{"name": "sessionid", "value": session, "url": live_server.url}])
        page, errors = context.new_page(), []
        page.on("pageerror", errors.append)
        page.on("console", lambda line: line.type == "error" and errors.append(line))
        assert "content-security-policy" in page.goto("/admin/").headers
        yield page
        expected = ("favicon.ico", "ERR_INTERNET_DISCONNECTED")
        described = [f"{error} {getattr(error, 'location', '')}" for error in errors]
        assert [text for text in described if not any(word in text for word in expected)] == []


def see(page, words):
    page.get_by_text(words).first.wait_for()


def click(page, name, role="link"):
    page.locator("#content").get_by_role(role, name=name, exact=isinstance(name, str)).first.click()


def confirm(page):
    click(page, re.compile("Yes, I"), "button")


def test_failed_job_is_found_from_the_overview_and_retried(page, site):
    site.configure(JOB_HANDLERS={"print": handler("fail")})
    job = JobFactory(method="print", params={"times": 1})
    site.start("--processes", "1")
    wait_for_status(job, "failed")

    page.goto(OVERVIEW)
    click(page, "1 Failed or timed out")
    click(page, f"print #{job.pk}")
    see(page, "RuntimeError: Out of paper")
    click(page, "Retry")
    confirm(page)
    see(page, "Retried 1 job.")
    page.locator("#tc-status", has_text="Succeeded").wait_for()


def test_all_that_match_are_cancelled_with_one_confirmation(page, monkeypatch):
    monkeypatch.setattr(job_actions, "SECONDS_PER_REQUEST", 0)
    many(2100), JobFactory(status="scheduled")
    page.goto(JOBS)
    click(page, "Ready 2,100")
    page.wait_for_url("**/?status=ready")
    page.check("#action-toggle")
    click(page, "Select all 2,100 jobs", "button")
    page.select_option("[name=action]", label="Cancel selected jobs")
    page.click("button[name=index]")
    see(page, "Cancel 2,100 jobs?")
    confirm(page)
    see(page, "Cancelled 2,100 jobs.")
    assert Job.objects.exclude(status="cancelled").get().status == "scheduled"


def test_method_is_paused_and_resumed(page):
    page.goto(OVERVIEW)
    click(page, "Pause echo", "button")
    see(page, "Paused echo.")
    assert Pause.objects.get().method == "echo"
    click(page, "Resume echo", "button")
    see(page, "Resumed echo.")
    assert not Pause.objects.exists()


def test_schedule_is_added_and_paused(page):
    page.goto(SCHEDULES)
    click(page, re.compile("Add schedule", re.IGNORECASE))
    page.get_by_label("Name").fill("digest")
    page.get_by_label("Method").select_option("echo")
    page.get_by_label("Cron").fill("0 9 * * Mon-Fri")
    click(page, "Save and continue editing", "button")
    see(page, "At 09:00 on Monday through Friday")
    click(page, "Pause", "button")
    see(page, "It is paused.")
    assert IntervalLock.objects.get(name="digest").paused


def test_overview_refreshes_itself_until_paused_and_says_when_it_cannot(page):
    page.clock.install()
    page.goto(OVERVIEW)
    JobFactory()
    page.clock.run_for(5000)
    see(page, 'No live processor serves "echo"')

    click(page, "Pause refresh", "button")
    page.reload()
    page.evaluate("() => { const real = fetch; window.calls = 0;"
                  " window.fetch = (...given) => (calls++, real(...given)); }")  # fmt: skip
    page.clock.run_for(30_000)
    assert page.evaluate("calls") == 0

    page.context.set_offline(True)
    click(page, "Resume refresh", "button")
    page.clock.run_for(5000)
    see(page, "Cannot refresh.")


@pytest.mark.parametrize("state", ["empty", "busy"])
def test_every_page_fits_the_screen(page, settings, state):
    pages = {"overview": OVERVIEW, "jobs": JOBS, "schedules": SCHEDULES, "processors": PROCESSORS}
    if state == "busy":
        settings.JOB_HANDLERS = scene.HANDLERS
        pages |= {name: page_of(row) for name, row in vars(scene.build()).items()}
        pages["confirm"] = f"{JOBS}act/retry/?status=failed,timed-out"
        pages["filtered"] = f"{JOBS}?status=failed,timed-out&method=sendInvoice&since=1h"
    else:
        pages |= {"add-job": f"{JOBS}add/", "add-schedule": f"{SCHEDULES}add/"}
    for (name, address), (size, width) in itertools.product(pages.items(), WIDTHS.items()):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.goto(address).ok
        assert page.evaluate("document.documentElement.scrollWidth") <= width, (name, size)
        for theme in ("light", "dark") if (folder := os.environ.get("SCREENSHOTS")) else ():
            page.emulate_media(color_scheme=theme)
            path = Path(folder, f"{state}-{name}-{size}-{theme}.png")
            page.screenshot(path=path, full_page=True, caret="initial", animations="disabled")
