import pytest
from django.db import connection, transaction
from django.test import Client

from task_coordinator.admin import job_actions
from task_coordinator.health import selection
from task_coordinator.models import Job
from tests import settings
from tests.health.rows import ago, many
from tests.support.factories import IntervalLockFactory, JobFactory

from .pages import JOBS, logged, page_of, submit, text

CASES = [
    ("retry", "failed", "ready"),
    ("run", "scheduled", "ready"),
    ("cancel", "ready", "cancelled"),
    ("delete", "succeeded", None),
]


def status_of(job):
    return Job.objects.filter(pk=job.pk).values_list("status", flat=True).first()


def choose(client, action, jobs, query="", across=False):
    form = {"action": f"{action}_selected", "index": 0, "select_across": int(across)}
    form["_selected_action"] = [job.pk for job in jobs]
    return client.post(f"{JOBS}?{query}", form, follow=True)


@pytest.mark.parametrize(("action", "before", "after"), CASES)
def test_action_waits_for_its_confirmation_and_is_logged(staff, action, before, after):
    client = staff("view_job", f"{action}_job")
    job, bystander = JobFactory.create_batch(2, status=before)
    address = f"{JOBS}act/{action}/?ids={job.pk}"
    assert address in client.get(page_of(job)).text

    questions = [client.get(address), choose(client, action, [job])]
    assert status_of(job) == before
    assert all("1 job" in text(question) for question in questions)

    answer = text(submit(client, questions[0]))
    assert (status_of(job), status_of(bystander)) == (after, before)
    [(name, message)] = logged()
    assert name == str(job) and message in answer


@pytest.mark.parametrize(("action", "before", "after"), CASES)
def test_no_other_permission_allows_an_action(staff, action, before, after):
    others = [f"{name}_job" for name, *_ in CASES if name != action]
    client, job = staff("view_job", "add_job", "change_job", *others), JobFactory(status=before)
    assert f"act/{action}/" not in client.get(page_of(job)).text
    assert client.post(f"{JOBS}act/{action}/?ids={job.pk}").status_code == 403
    assert "Yes, I" not in choose(client, action, [job]).text
    assert status_of(job) == before


def test_view_only_staff_can_change_nothing(staff):
    client, job = staff("view_job"), JobFactory()
    assert "action-checkbox" not in client.get(JOBS).text
    for address in (page_of(job), f"{JOBS}{job.pk}/delete/", f"{JOBS}add/"):
        assert client.post(address, {"method": "echo", "post": "yes"}).status_code == 403
    assert list(Job.objects.values_list("status", flat=True)) == ["ready"]


def test_action_needs_the_csrf_token(admin_user):
    client, job = Client(enforce_csrf_checks=True), JobFactory()
    client.force_login(admin_user)
    assert client.post(f"{JOBS}act/cancel/?ids={job.pk}").status_code == 403


def test_confirmation_warns_that_a_timed_out_job_may_have_done_its_work(admin_client):
    jobs = [JobFactory(status=status) for status in ("failed", "timed-out", "succeeded")]
    page = text(choose(admin_client, "retry", jobs))
    assert "Retry 2 jobs?" in page and "left as they are" in page
    assert "may already have done its work. 1 job here timed out" in page
    assert "may already" not in text(choose(admin_client, "retry", jobs[:1]))


@pytest.mark.parametrize("cap", [50, 10_000], ids=["uncounted", "counted"])
def test_action_reaches_all_that_match_over_several_requests(admin_client, monkeypatch, cap):
    monkeypatch.setattr(selection, "CAP", cap)
    monkeypatch.setattr(job_actions, "SECONDS_PER_REQUEST", 0)
    jobs = many(1100, status="failed")
    spared = [JobFactory(status="failed", method="other"), JobFactory(status="timed-out")]

    question = choose(admin_client, "retry", jobs[:1], "status=failed&method=echo", across=True)
    spared.append(JobFactory(status="failed"))
    halfway = submit(admin_client, question)
    assert "Retried 1,000 jobs. There are more." in text(halfway)
    done = submit(admin_client, halfway)

    assert "Retried 1,100 jobs." in text(done)
    assert done.redirect_chain == [(f"{JOBS}?status=failed&method=echo", 302)]
    assert set(Job.objects.exclude(status="ready")) == set(spared)
    filters = "Status: Failed; Method: echo"
    assert logged() == [("Retried 1,000 jobs.", filters), ("Retried 100 jobs.", filters)]


def test_batches_commit_one_by_one_under_atomic_requests(
    transactional_db, admin_client, monkeypatch
):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    job, autocommits = JobFactory(), []

    def watch(execute, sql, *args):
        if "django_admin_log" in sql and sql.startswith("INSERT"):
            autocommits.append(transaction.get_autocommit())
        return execute(sql, *args)

    with connection.execute_wrapper(watch):
        admin_client.post(f"{JOBS}act/cancel/?ids={job.pk}")
    assert autocommits == [True]


def test_mistaken_filter_changes_no_job(admin_client):
    job = JobFactory()
    for query in ("methd=other", "ids=x", "ids=", "ids=,"):
        admin_client.post(f"{JOBS}act/cancel/?{query}")
    admin_client.post(f"{JOBS}%20/delete/")
    assert status_of(job) == "ready"


def test_job_that_moved_on_after_the_question_is_left_alone(admin_client):
    job = JobFactory()
    question = admin_client.get(f"{JOBS}{job.pk}/delete/")
    Job.objects.update(status="running")
    assert "Nothing was changed" in text(submit(admin_client, question))
    assert status_of(job) == "running" and not logged()


def test_only_the_latest_run_of_a_schedule_is_retried(admin_client):
    lock = IntervalLockFactory()
    runs = [JobFactory(status="failed", interval_lock=lock, tick=ago(hours=n)) for n in (2, 1)]
    answer = text(submit(admin_client, choose(admin_client, "retry", runs)))
    assert "Retried 1 job." in answer and "1 job was left as it is" in answer
    assert [status_of(run) for run in runs] == ["failed", "ready"]


def test_running_job_shows_that_it_is_being_cancelled(admin_client):
    job = JobFactory(status="running")
    assert "Cancelling" in text(submit(admin_client, choose(admin_client, "cancel", [job])))


def test_way_back_stays_on_the_site(admin_client):
    job = JobFactory()
    response = admin_client.post(f"{JOBS}act/cancel/?ids={job.pk}", {"back": "//example.com/"})
    assert response.url == page_of(job)


WITH_ADMIN = {
    name: getattr(settings, name) for name in ("INSTALLED_APPS", "MIDDLEWARE", "ROOT_URLCONF")
}
SITE_WITH_ROWS_THAT_POINT_TO_JOBS = """
from django.contrib.auth.models import Permission, User
from django.db import connection, models, transaction
from django.test import Client
from task_coordinator.models import Job

def model(name, on_delete):
    fields = {"__module__": "tests.testapp.models", "job": models.ForeignKey(Job, on_delete)}
    editor.create_model(made := type(name, (models.Model,), fields))
    return made

with connection.schema_editor() as editor:
    Export, Receipt = model("Export", models.CASCADE), model("Receipt", models.PROTECT)
    client, user = Client(SERVER_NAME="localhost"), User.objects.create(is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__endswith="_job"))
    client.force_login(user)
    Export.objects.create(job=Job.objects.create())
    receipt = Receipt.objects.create(job=Job.objects.get())
    address = "/admin/task_coordinator/job/act/delete/?status=ready"
    assert client.post(address).status_code == 403
    User.objects.update(is_superuser=True)
    assert "deleted with them: exports." in client.get(address).text
    assert "other rows refer to a job" in client.post(address, follow=True).text
    receipt.delete()
    assert "Deleted 1 job." in client.post(address, follow=True).text
    editor.deferred_sql.clear()
    transaction.set_rollback(True)
"""


@pytest.mark.postgres
def test_deleting_respects_the_sites_own_rows(site):
    process = site.python(SITE_WITH_ROWS_THAT_POINT_TO_JOBS, settings=WITH_ADMIN)
    process.wait(60)
    assert process.returncode == 0, process.output
