"""One rule hides secrets in the admin and in the app's log lines."""

import json
import logging
import time

import pytest

from task_coordinator import every, schedule
from task_coordinator.models import IntervalLock
from task_coordinator.testing import run_jobs
from tests.admin.pages import JOBS, page_of
from tests.backend.conftest import tasks_setting
from tests.support import handler
from tests.support.factories import JobFactory
from tests.testapp import framework_tasks as tasks

TEXTS = [
    "https://ann:s3cret@example.com/shown",
    "https://s3cret@example.com/shown",
    "postgres://ann:s3cret@example.com/shown",
    "https://example.com/shown?api_key=s3cret",
    "shown, with Bearer s3cret.0-9_z",
    "shown\nAuthorization: Basic s3cret==\nAccept: */*",
    "shown\nCookie: a=1; session=s3cret",
    "shown {'Authorization': 'Token s3cret', 'n': 1}",
    '{"password": "s3cret and \\" s3cret", "shown": 1}',
    "shown X-Request-Id: 7, Authorization: Basic s3cret",
    "shown X-Api-Key:s3cret",
    "shown Api-Key: s3cret",
    """shown {'body': '{"password": "s3cret"}'}""",
    "shown [('Authorization', 'Basic s3cret')]",
    "shown PGPASSWORD=s3cret db_password='a s3cret'",
    "shown bearer s3cret",
    "shown: host=db password=s3cret user=ann",
]


@pytest.mark.parametrize(
    "value",
    [
        {"Cookie": "s3cret", "shown": 1},
        {"set-cookie": ["s3cret"], "shown": 1},
        [["Authorization", "s3cret"], ["Accept", "shown"]],
        [{"name": "X-Api-Key", "value": "s3cret"}, {"name": "Accept", "value": "shown"}],
        *TEXTS,
    ],
    ids=str,
)
def test_admin_masks_a_secret_in_params_and_results(admin_client, value):
    job = JobFactory(status="succeeded", params={"sent": value}, result=value)
    page = admin_client.get(page_of(job)).text
    assert "s3cret" not in page and page.count("shown") >= 2


@pytest.mark.parametrize("text", TEXTS)
def test_secret_in_an_error_is_masked_in_the_log_and_the_admin(
    admin_client, settings, caplog, text
):
    settings.JOB_HANDLERS = {"fail": handler("fail")}
    job = schedule("fail", {"message": text})

    run_jobs(raise_errors=False)

    [record] = caplog.records
    assert isinstance(record.exc_info[1], RuntimeError)
    for shown in (logging.Formatter().format(record), admin_client.get(page_of(job)).text):
        assert "s3cret" not in shown and "shown" in shown
    assert "s3cret" not in admin_client.get(JOBS).text


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'order'",
        "AuthenticationFailed: the account is locked",
        "Write to ann@example.com, or see https://example.com/a@b",
        "The bearer of this letter",
    ],
)
def test_ordinary_error_is_shown_whole(db, settings, caplog, text):
    settings.JOB_HANDLERS = {"fail": handler("fail")}
    schedule("fail", {"message": f"first\n{text}"})
    run_jobs(raise_errors=False)
    assert f"\n{text}" in caplog.text


def test_progress_message_is_masked(admin_client):
    report = {"done": 1, "total": 2, "message": TEXTS[0]}
    page = admin_client.get(page_of(JobFactory(status="running", progress=report))).text
    assert "s3cret" not in page and "shown" in page


@pytest.mark.parametrize(
    "unit",
    ["a", "a:", "://", "://a:", "'key': '", "key=", "Bearer ", "bearer ", "a-", "('key', '", '"a'],
)
def test_masking_takes_time_in_proportion_to_the_text(admin_client, unit):
    job = JobFactory(params={"text": unit * (500_000 // len(unit))})
    began = time.process_time()
    assert admin_client.get(page_of(job)).status_code == 200
    assert time.process_time() - began < 10  # A quadratic search takes many minutes.


@pytest.mark.parametrize("method", ["tasks.default", "tasks.default:failure"])
@pytest.mark.parametrize("task", [tasks.log_in, tasks.log_in_with_context])
def test_tasks_arguments_are_masked_by_their_parameters_names(admin_client, settings, task, method):
    settings.TASKS = tasks_setting()
    params = {"task": task.module_path, "args": ["shown", "s3cret", "s3cret", "s3cret"]}
    page = admin_client.get(page_of(JobFactory(method=method, params=params))).text
    assert "s3cret" not in page and "shown" in page


def test_arguments_of_a_task_that_is_gone_are_all_masked(admin_client, settings):
    settings.TASKS = tasks_setting()
    job = JobFactory(method="tasks.default", params={"task": "gone.task", "args": ["s3cret"]})
    assert "s3cret" not in admin_client.get(page_of(job)).text


def test_editing_a_schedule_keeps_every_kind_of_masked_value(admin_client, settings):
    settings.TASKS = tasks_setting()
    params = {"task": tasks.log_in.module_path, "args": ["ann", "s3cret"], "texts": TEXTS}
    stored = every("digest", "tasks.default", params, interval="1h")
    response = admin_client.get(page_of(stored))
    assert "s3cret" not in response.text
    shown = json.loads(response.context["adminform"].form["params"].value())

    form = {"method": "tasks.default", "interval": "1h", "catch_up": "latest"}
    admin_client.post(page_of(stored), form | {"params": json.dumps(shown | {"n": 1})})

    assert IntervalLock.objects.get().params == params | {"n": 1}
