import json
from datetime import timedelta

import pytest

from task_coordinator import every
from task_coordinator.models import IntervalLock
from tests.health.rows import ago
from tests.support.factories import IntervalLockFactory, JobFactory

from .pages import SCHEDULES, logged, page_of, text

FORM = {"name": "digest", "method": "echo", "catch_up": "latest"}
STARS = "*" * 20


def test_pages_show_the_rule_the_next_ticks_and_the_history(admin_client):
    lock = every("digest", "echo", cron="0 9 * * mon-fri", timezone="Europe/Berlin")
    IntervalLock.objects.update(skipped=17)
    JobFactory(interval_lock=lock, tick=ago(days=2), status="succeeded")
    last = JobFactory(interval_lock=lock, tick=ago(days=1), status="failed", error="No paper")

    listing = text(admin_client.get(SCHEDULES))
    assert "At 09:00 on Monday through Friday (Europe/Berlin)" in listing
    assert "Failed 17 At run time" in listing
    response = admin_client.get(page_of(lock))
    assert text(response).count(":00:00 UTC") == 5
    assert f"echo #{last.pk} Failed No paper" in text(response)


def test_corrupt_schedule_is_shown_and_can_be_mended(admin_client):
    lock = IntervalLockFactory(name="digest", interval=None, cron="0 0 31 2 *")
    assert "Not a valid rule" in text(admin_client.get(SCHEDULES))
    assert "Not a valid rule" in text(admin_client.get(page_of(lock)))
    assert admin_client.post(page_of(lock), FORM | {"cron": "@daily"}).status_code == 302


def test_schedule_is_added_and_edited(staff):
    client = staff("add_intervallock", "change_intervallock")
    client.post(
        f"{SCHEDULES}add/", FORM | {"interval": "1 Hour", "offset": "10m", "timeout": "none"}
    )
    lock = IntervalLock.objects.get()
    assert (lock.interval, lock.next_run_at.minute) == (timedelta(hours=1), 10)
    shown = client.get(page_of(lock)).context["adminform"].form.initial
    assert (shown["interval"], shown["offset"], shown["timeout"]) == ("1h", "10min", "none")

    lock.pause()
    client.post(page_of(lock), FORM | {"name": "other", "cron": "30 4 * * *", "timezone": "utc"})
    lock = IntervalLock.objects.get()
    assert (lock.name, lock.interval, lock.timeout, lock.paused) == ("digest", None, None, True)
    assert f"{lock.next_run_at:%H:%M}" == "04:30"
    assert [name for name, _ in logged()] == ["digest", "digest"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, 'one of "interval" and "cron"'),
        ({"interval": "5s", "cron": "@daily"}, "only one"),
        ({"interval": "5"}, "has no unit"),
        ({"interval": "1ms"}, "100ms"),
        ({"cron": "0 0 31 2 *"}, "0 0 31 2 *"),
        ({"cron": "@daily", "timezone": "Berlin/Europe"}, "unknown time zone"),
        ({"interval": "5s", "name": "taken"}, "already exists"),
        ({"interval": "5s", "name": "declared"}, "is in JOB_SCHEDULES"),
    ],
)
def test_form_names_a_mistake(admin_client, settings, fields, message):
    settings.JOB_SCHEDULES = {"declared": {"method": "echo", "interval": "1h"}}
    IntervalLockFactory(name="taken")
    response = admin_client.post(f"{SCHEDULES}add/", FORM | fields)
    assert message in " ".join(e for errors in response.context["errors"] for e in errors)
    assert IntervalLock.objects.get().interval == timedelta(minutes=1)


def test_editing_keeps_the_secrets_that_it_does_not_show(admin_client):
    params = {"token": "s3cret", "to": [{"password": "s3cret2", "n": 1}]}
    lock = every("digest", "echo", params, interval="1h")
    assert "s3cret" not in admin_client.get(page_of(lock)).text

    def save(params):
        form = FORM | {"interval": "1h", "params": json.dumps(params)}
        return admin_client.post(page_of(lock), form)

    assert "A masked value has moved" in text(save({"new_token": STARS}))
    save({"token": STARS, "to": [{"password": STARS, "n": 2}]})
    assert IntervalLock.objects.get().params == params | {"to": [{"password": "s3cret2", "n": 2}]}


def test_editing_keeps_a_masked_url_only_while_it_is_unchanged(admin_client):
    params = {"url": "https://ann:s3cret@example.com/", "token": None, "on": 1}
    lock = every("digest", "echo", params, interval="1h")
    shown = json.loads(admin_client.get(page_of(lock)).context["adminform"].form["params"].value())
    assert shown["url"] == f"https://ann:{STARS}@example.com/"

    def save(**changes):
        form = FORM | {"interval": "1h", "params": json.dumps(shown | changes)}
        return admin_client.post(page_of(lock), form)

    assert "in place of the stars" in text(save(url=f"https://ann:{STARS}@example.org/"))
    save(on=True)
    stored = IntervalLock.objects.get().params
    assert stored == params and stored["on"] is True


def test_no_filter_reveals_masked_params(staff):
    every("digest", "echo", {"token": "s3cret"}, interval="1h")
    client = staff("view_intervallock")
    assert client.get(f"{SCHEDULES}?params__token__startswith=s").status_code == 400
    assert "digest" in text(client.get(f"{SCHEDULES}?method=echo"))


def test_schedule_from_the_settings_is_read_only_until_it_leaves_them(admin_client, settings):
    settings.JOB_SCHEDULES = {"digest": {"method": "echo", "interval": "1min"}}
    lock = IntervalLockFactory(name="digest", declared_by=1, params={"token": "s3cret"})
    page = admin_client.get(page_of(lock)).text
    assert 'name="_save"' not in page and "s3cret" not in page and STARS in page
    assert admin_client.post(page_of(lock), FORM | {"interval": "5s"}).status_code == 403
    delete = f"{SCHEDULES}{lock.pk}/delete/"
    assert admin_client.post(delete, {"post": "yes"}).status_code == 403

    settings.JOB_SCHEDULES = {}
    admin_client.post(delete, {"post": "yes"})
    assert not IntervalLock.objects.exists()


def test_pause_resume_and_run_now(staff):
    client = staff("view_intervallock", "pause_intervallock", "run_intervallock")
    lock = IntervalLockFactory(name="digest", declared_by=1)
    act = f"{SCHEDULES}{lock.pk}/act"
    assert client.get(f"{act}/pause/").status_code == 405
    assert "It is paused" in text(client.post(f"{act}/pause/", follow=True))
    client.post(SCHEDULES, {"action": "resume_selected", "_selected_action": lock.pk})
    assert not IntervalLock.objects.get().paused

    client.post(f"{act}/run/")
    assert "has an unfinished run" in text(client.post(f"{act}/run/", follow=True))
    assert lock.runs.count() == 1
    messages = ["Paused digest.", "Resumed digest.", "Added a run of digest."]
    assert [message for _, message in logged()] == messages


def test_view_only_staff_can_change_nothing(staff):
    client, lock = staff("view_intervallock"), IntervalLockFactory(params={"token": "s3cret"})
    page = client.get(page_of(lock)).text
    assert "/act/" not in page and "s3cret" not in page
    for path in ("act/pause", "act/resume", "act/run", "change", "delete"):
        assert client.post(f"{SCHEDULES}{lock.pk}/{path}/", {"post": "yes"}).status_code == 403
    client.post(SCHEDULES, {"action": "pause_selected", "_selected_action": lock.pk})
    assert not IntervalLock.objects.get().paused and not lock.runs.exists()
