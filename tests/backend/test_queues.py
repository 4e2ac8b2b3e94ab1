"""A queue is a method, and a task is an ordinary job."""

from datetime import timedelta

import django
import pytest
from django.core import checks

from task_coordinator import schedule, schedule_many
from task_coordinator.backend import TaskBackend
from task_coordinator.config import registry
from task_coordinator.config.queues import BACKEND
from task_coordinator.models import Job
from task_coordinator.testing import run_jobs
from tests.backend.conftest import tasks_setting
from tests.support import wait_until
from tests.testapp import framework_tasks as tasks
from tests.testapp.framework_tasks import InvalidTask, exceptions, framework

pytestmark = pytest.mark.django_db

ECHO = "tests.testapp.handlers.echo"


class Subclass(TaskBackend):
    pass


def mistakes():
    return [f"{message.id[-4:]} {message.msg}" for message in checks.run_checks(databases=[])]


def test_options_come_from_the_backend_then_the_queue_then_job_handlers(settings):
    settings.TASKS = tasks_setting(
        retries=1, timeout="1min", priority=3, queues={"mail": {"retries": 2, "timeout": None}}
    )
    settings.JOB_HANDLERS = {"tasks.mail": {"retries": 3, "handle_failure": ECHO}}

    default, mail = registry.declared("tasks.default"), registry.declared("tasks.mail")
    tasks.throw.using(queue_name="mail").enqueue("plain")

    assert (default.retries, default.timeout) == (1, timedelta(minutes=1))
    assert (mail.retries, mail.timeout) == (3, None)
    task, follow_up = run_jobs("1h", raise_errors=False)
    assert (task.method, task.priority, task.attempt) == ("tasks.mail", 3, 4)
    assert follow_up.result["task"] == tasks.throw.module_path
    assert mistakes() == []


def test_with_any_queue_allowed_those_not_mentioned_share_the_default_method(settings):
    settings.TASKS = tasks_setting([], queues={"mail": {}})
    settings.JOB_HANDLERS = {"tasks.bulk": {"concurrency": 1}}

    results = [tasks.add.using(queue_name=name).enqueue(1) for name in ("mail", "bulk", "any: é")]

    methods = {str(job.pk): job.method for job in run_jobs()}
    assert [methods[r.id] for r in results] == ["tasks.mail", "tasks.bulk", "tasks.default"]
    assert tasks.add.get_result(results[2].id).task.queue_name == "any: é"


@pytest.mark.django_db(databases=["default", "other"])
def test_each_backend_may_have_its_own_database_and_class(settings):
    settings.TASKS = {
        "default": {"BACKEND": BACKEND},
        "reserve": {"BACKEND": f"{__name__}.Subclass", "OPTIONS": {"database": "other"}},
    }
    result = tasks.describe.using(backend="reserve").enqueue()

    assert run_jobs() == []
    assert len(run_jobs(using="other")) == 1
    stored = framework.task_backends["reserve"].get_result(result.id)
    assert (stored.status, stored.backend) == ("SUCCESSFUL", "reserve")


def test_other_backends_add_no_method(settings):
    settings.TASKS = {"default": {"BACKEND": f"{framework.__name__}.backends.dummy.DummyBackend"}}

    assert registry.entries() == {}


def test_task_can_be_put_on_a_schedule(settings):
    params = {"task": tasks.add.module_path, "args": [1, 2]}
    settings.JOB_SCHEDULES = {"sum": {"method": "tasks.mail", "params": params, "cron": "@daily"}}

    [job] = run_jobs("1d", schedules=True)

    assert mistakes() == []
    assert tasks.add.get_result(str(job.pk)).return_value == 3


@pytest.mark.parametrize(
    "params",
    [
        {"task": f"{tasks.__name__}.undeclared"},
        {"task": f"{tasks.__name__}.gone"},
        {"task": "tests.tools.benchmarks.__main__.main"},
        {"task": "nowhere.at_all"},
        {"task": ".relative.name"},
        {"task": ""},
        {"task": 7},
        {"task": tasks.add.module_path, "args": "12"},
        {},
    ],
)
def test_what_is_not_a_declared_task_is_never_called(ledger, params):
    job = schedule("tasks.default", params)

    with pytest.raises(InvalidTask):
        run_jobs()

    assert (Job.objects.get().status, ledger.count()) == ("failed", 0)
    with pytest.raises(exceptions.TaskResultDoesNotExist):
        framework.default_task_backend.get_result(str(job.pk))


def test_task_that_a_worker_could_not_find_is_refused_at_once():
    with pytest.raises(InvalidTask, match="Put @task on the function"):
        framework.task(tasks.undeclared).enqueue()


@pytest.mark.parametrize(
    ("written", "handlers", "expected"),
    [
        (tasks_setting(retrys=1), {}, 'E002 TASKS["default"]["OPTIONS"]: unknown option "retrys"'),
        (tasks_setting(handle=ECHO), {}, 'E002 TASKS["default"]["OPTIONS"]: unknown option'),
        (tasks_setting(timeout=5), {}, 'E003 TASKS["default"]["OPTIONS"]["timeout"]: 5 has no'),
        (tasks_setting(database="othr"), {}, 'Did you mean "other"?'),
        (tasks_setting(handle_failure="no.where"), {}, "E005 "),
        (tasks_setting(queues=["mail"]), {}, 'E001 TASKS["default"]["OPTIONS"]["queues"]'),
        (tasks_setting(queues={"mial": {}}), {}, '"mial" is not in QUEUES. Did you mean "mail"?'),
        (tasks_setting(queues={"mail": {"retries": -1}}), {}, '["queues"]["mail"]["retries"]'),
        (tasks_setting([], queues={7: {}}), {}, "E004 "),
        (tasks_setting("mail"), {}, 'E003 TASKS["default"]["QUEUES"]: must be a list'),
        (tasks_setting(None), {}, 'E003 TASKS["default"]["QUEUES"]: must be a list'),
        (tasks_setting(["a:b"]), {}, 'E003 TASKS["default"]["QUEUES"]: "a:b"'),
        ({"default": {"BACKEND": BACKEND, "QUEUE": []}}, {}, 'Did you mean "QUEUES"?'),
        ({"default": {"BACKEND": BACKEND, "OPTIONS": None}}, {}, "E001 "),
        ({**tasks_setting(retries=1), "b": {"BACKEND": BACKEND}}, {}, 'E006 TASKS["b"]'),
        (tasks_setting(), {"tasks.mial": {"retries": 1}}, 'Did you mean "tasks.mail"?'),
        (tasks_setting(), {"tasks.mail": ECHO}, 'E006 JOB_HANDLERS["tasks.mail"]: it is a queue'),
        (tasks_setting(), {"tasks.mail": {"retrys": 1}}, 'E002 JOB_HANDLERS["tasks.mail"]'),
    ],
)
def test_mistake_is_one_numbered_check(settings, written, handlers, expected):
    settings.TASKS, settings.JOB_HANDLERS = written, handlers

    [mistake] = mistakes()

    assert expected in mistake


def test_schedule_of_what_is_no_task_is_a_numbered_check(settings):
    params = {"task": f"{tasks.__name__}.undeclared"}
    settings.JOB_SCHEDULES = {"x": {"method": "tasks.mail", "params": params, "cron": "@daily"}}

    [mistake] = mistakes()

    assert mistake.startswith('E005 JOB_SCHEDULES["x"]["params"]: ')


@pytest.mark.skipif(django.VERSION >= (6, 0), reason="Django has the framework")
def test_missing_backport_is_a_numbered_check(site):
    site.write_module("django_tasks", "raise ModuleNotFoundError('django_tasks')")

    process = site.manage("check", settings={"TASKS": tasks_setting()})

    assert "task_coordinator.E005" in process.output
    assert "`tasks` extra" in process.output


def test_processor_runs_stops_and_recovers_tasks_with_tasks_alone(site):
    site.configure(JOB_HANDLERS={}, TASKS=tasks_setting(queues={"mail": {"timeout": "300ms"}}))
    results = [
        tasks.add.enqueue(1, 2),
        tasks.async_count.enqueue(),
        tasks.async_count.using(queue_name="mail").enqueue(3600),
        tasks.die.enqueue(),
    ]

    site.burst("--processes", "1")

    for result in results:
        result.refresh()
    assert [result.return_value for result in results[:2]] == [3, 0]
    assert [result.errors[0].exception_class for result in results[2:]] == [TimeoutError] * 2


@pytest.mark.postgres
def test_receivers_that_a_worker_connects_late_are_heard(site, ledger):
    site.configure(JOB_HANDLERS={}, TASKS=tasks_setting())
    site.start("--processes", "1")
    for task, args in ((tasks.add, [1]), (tasks.listen, [])):
        Job.objects.get(pk=task.enqueue(*args).id).wait("30s")

    result = tasks.add.enqueue(1)

    def statuses():
        return [e.data["status"] for e in ledger.entries() if e.data.get("id") == result.id]

    wait_until(lambda: statuses() == ["RUNNING", "SUCCESSFUL"])


@pytest.mark.parametrize("key", ["idempotency_key", "dedupe_key"])
@pytest.mark.parametrize("together", [False, True])
def test_two_tasks_of_a_queue_do_not_share_a_key(key, together):
    params = [{"task": task.module_path, "args": [7]} for task in (tasks.add, tasks.echo)] * 2

    if together:
        jobs = schedule_many("tasks.default", params, **{key: "product-7"})
    else:
        jobs = [schedule("tasks.default", each, **{key: "product-7"}) for each in params]

    assert jobs[:2] == jobs[2:] == run_jobs()
    assert [job.params for job in Job.objects.order_by("id")] == params[:2]


@pytest.mark.parametrize("method", ["cleanup", "tasks.cleanup"])
@pytest.mark.parametrize("key", ["idempotency_key", "dedupe_key"])
def test_handlers_key_ignores_a_param_that_is_called_task(settings, method, key):
    settings.JOB_HANDLERS = {method: ECHO}
    first, second = (schedule(method, {"task": name}, **{key: "k"}) for name in "ab")
    assert first == second


def test_app_that_is_missing_from_installed_apps_is_a_numbered_check(site):
    site.write_module("shop", f"import {framework.__name__} as tasks\n@tasks.task\ndef f(): ...")
    settings = {"TASKS": tasks_setting(), "INSTALLED_APPS": ["shop"], "ROOT_URLCONF": None}

    output = site.manage("check", settings=settings).output

    assert "task_coordinator.E009" in output and "INSTALLED_APPS" in output
