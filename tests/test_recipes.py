"""Runs the code of docs/recipes.md as the module shop.jobs, in a shop that the tests make up."""

import json
import re
import sys
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
from django.db import connection, models
from django.test.utils import isolate_apps
from django.utils import timezone

from task_coordinator import Processor, schedule
from task_coordinator.models import Job
from task_coordinator.signals import job_started
from task_coordinator.testing import run_jobs, time_out
from tests.support import wait_for_status, wait_until
from tests.testapp.models import Note

PAGE = Path(__file__).resolve().parents[1] / "docs" / "recipes.md"


@pytest.fixture
def recipe(settings, monkeypatch):
    def load(title, **shop):
        [section] = [text for text in PAGE.read_text().split("\n## ") if text.startswith(title)]
        configuration, code = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
        shop["jobs"] = jobs = ModuleType("shop.jobs")
        monkeypatch.setitem(sys.modules, "shop", SimpleNamespace(**shop))
        for name, module in shop.items():
            monkeypatch.setitem(sys.modules, f"shop.{name}", module)
        exec(configuration + code, vars(jobs))
        settings.JOB_HANDLERS = jobs.JOB_HANDLERS
        return jobs

    return load


@pytest.fixture
def shop_models(transactional_db):
    with isolate_apps("tests.testapp"):

        class Account(models.Model):  # noqa: DJ008
            balance = models.IntegerField(default=0)

            class Meta:
                app_label = "testapp"

    with connection.schema_editor() as editor:
        editor.create_model(Account)
    yield SimpleNamespace(Account=Account)
    with connection.schema_editor() as editor:
        editor.delete_model(Account)


def test_ordered_webhooks(db, recipe):
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if len(received) > 1:  # The first request gets no answer.
                self.send_response(204)
                self.end_headers()

    jobs = recipe("Ordered webhooks")
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            for endpoint, event in [(1, "paid"), (1, "shipped"), (2, "other")]:
                jobs.notify(endpoint, f"http://127.0.0.1:{server.server_port}/", event)
            run_jobs("1min", raise_errors=False)
        finally:
            server.shutdown()
    assert received == ["paid", "other", "paid", "shipped"]


def test_payment_that_must_not_repeat(recipe, shop_models, monkeypatch):
    charges, mails = [], []
    gateway = SimpleNamespace(charge=lambda *charge: charges.append(charge))
    jobs = recipe("A payment", gateway=gateway, models=shop_models)
    monkeypatch.setattr(jobs, "mail_admins", lambda _, text: mails.append(text))
    account = shop_models.Account.objects.create()
    for _ in range(2):
        jobs.top_up(1, account.pk, 500)
        run_jobs()
    in_doubt = time_out(jobs.top_up(2, account.pk, 70))
    run_jobs("1h")
    assert (charges, mails) == ([(1, 500)], ["Was order 2 charged?"])
    assert shop_models.Account.objects.get().balance == 500
    in_doubt.retry()
    run_jobs()
    assert shop_models.Account.objects.get().balance == 570


def test_import_with_a_final_callback(db, recipe, mailoutbox):
    def load_products(name):
        Note.objects.create(text=name)
        return {"a.csv": 2, "c.csv": 3}[name]

    jobs = recipe("An import", catalog=SimpleNamespace(load_products=load_products))
    jobs.start_import(["a.csv", "b.csv", "c.csv"], "buyer@example.com")
    run_jobs(raise_errors=False)
    assert [mail.body for mail in mailoutbox] == ["5 products imported.\nb.csv: failed"]
    assert sorted(note.text for note in Note.objects.all()) == ["a.csv", "c.csv"]


def test_long_job_that_survives_deploys(recipe, shop_models):
    indexed, running = [], []

    def index(batch):
        indexed.extend(batch)
        if len(indexed) == 100:
            wait_until(lambda: running[0].stopping)

    def note(job, **_):
        running.append(job)

    recipe("A long job", search=SimpleNamespace(index=index), models=shop_models)
    accounts = shop_models.Account.objects.bulk_create(shop_models.Account() for _ in range(250))
    job = schedule("reindex")
    job_started.connect(note)
    processor = Processor().start()
    try:
        wait_until(lambda: indexed)
    finally:
        processor.stop()
        job_started.disconnect(note)
    assert wait_for_status(job, "ready").params["done"] == len(indexed) == 100
    [job] = run_jobs()
    assert (indexed, job.result, job.attempt) == (accounts, {"indexed": 250}, 1)
    assert job.progress["done"] == job.progress["total"] == 250


def test_job_that_reschedules_itself(db, recipe):
    answers = [False, False, True, False]
    jobs = recipe("A job that", carrier=SimpleNamespace(has_delivered=lambda _: answers.pop(0)))
    assert jobs.track("P1") == jobs.track("P1")
    [job] = run_jobs("16min")
    assert (job.result, job.params["minutes"]) == ({"delivered": True}, 20)
    Job.objects.filter(pk=jobs.track("P2").pk).update(created_at=timezone.now() - timedelta(31))
    [job] = run_jobs(raise_errors=False)
    assert (job.status, "30 days" in job.error) == ("failed", True)
