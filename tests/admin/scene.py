"""A shop on a bad day, which fills every page of the admin."""

import math
import random
from types import SimpleNamespace

from task_coordinator import Scheduler, every, schedule
from task_coordinator.models import Attempt, IntervalLock, Job, Lease
from tests.health.rows import ago, ended, many, processor, tally
from tests.support import handler
from tests.support.factories import JobFactory

#: The usual run time of each method, in seconds, and its share of the work.
METHODS = {
    "chargeCard": (0.8, 2),
    "exportOrders": (42, 0.1),
    "pollFeed": (0.3, 1),
    "sendEmail": (0.12, 5),
    "sendInvoice": (1.4, 1),
    "tasks.default": (0.05, 2),
}
HANDLERS = {method: handler("nothing", retries=2) for method in METHODS}
TRACEBACK = """Traceback (most recent call last):
  File "/srv/shop/jobs.py", line 48, in send_invoice
    mailer.send(order.customer.email, attachment=render(order))
  File "/srv/shop/mailer.py", line 19, in send
    with smtplib.SMTP(HOST, timeout=10) as server:
         ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
ConnectionRefusedError: [Errno 111] Connection refused"""


def build():
    _history(random.Random(1))
    first, second = (processor(*METHODS, schedules=["poll-feeds"], slots=4) for _ in range(2))
    for number, lease in enumerate((first, second), start=1):
        Lease.objects.filter(id=lease).update(host=f"worker-{number}", started_at=ago(hours=31))

    polling = every("poll-feeds", "pollFeed", {"url": "https://example.com/feed"}, interval="5min")
    IntervalLock.objects.update(declared_by=first, skipped=3)
    invoices = every("invoices", "sendInvoice", cron="0 9 * * mon-fri", timezone="Europe/Berlin")
    every("nightly-export", "exportOrders", cron="@daily").pause()
    for n in range(1, 6):
        at = ago(minutes=5 * n)
        ended("succeeded", at, took=0.3, method="pollFeed", interval_lock=polling, tick=at)

    many(140, method="sendEmail", run_at=ago(seconds=8))
    many(1250, method="sendEmail", status="scheduled")
    many(12, method="chargeCard", run_at=ago(minutes=14))
    Scheduler().pause("chargeCard")
    many(3, method="sendEmail", status="running", processor=second)
    params = {"order": 80412, "to": "customer@example.com", "api_key": "hidden"}
    [failed] = ended(
        "failed", ago(minutes=6), method="sendInvoice", params=params, error=TRACEBACK, attempt=3,
        idempotency_key="invoice-80412", interval_lock=invoices, tick=ago(minutes=9),
    )  # fmt: skip
    Job.objects.filter(pk=failed.pk).update(created_at=ago(minutes=9, seconds=2))
    for number, end in enumerate((ago(minutes=9), ago(minutes=8), failed.finished_at), start=1):
        Attempt.objects.create(
            job=failed, number=number, status="failed", error=TRACEBACK,
            started_at=end - (failed.finished_at - failed.started_at), finished_at=end,
        )  # fmt: skip
    blocked = schedule("sendEmail", {"order": 80412}, after=failed)
    ended("timed-out", ago(minutes=3), took=30, method="chargeCard", error="Timed out after 30s.")
    ended("cancelled", ago(minutes=2), method="exportOrders")
    JobFactory(method="tasks.default", status="succeeded", params={"task": "shop.tasks.resize"})
    progress = {"done": 6400, "total": 10_000, "message": "Writing rows"}
    running = JobFactory(
        method="exportOrders", status="running", processor=first, progress=progress
    )
    tally()
    return SimpleNamespace(
        failed=failed, blocked=blocked, running=running, polling=polling, invoices=invoices
    )


def _history(dice):
    for minutes in (*range(1410, 60, -60), *range(59, 0, -1)):
        load = (1.5 + math.sin(minutes / 200 + 1)) * (25 if minutes > 60 else 1)
        for method in dice.sample(sorted(METHODS), 4):
            took, share = METHODS[method]
            count = round(load * share * dice.uniform(0.5, 1))
            ended(
                "succeeded", ago(minutes=minutes), count, took * dice.uniform(0.6, 2), method=method
            )
        if 5 < minutes < 13 or dice.random() < 0.1:
            count = dice.randint(1, 4)
            ended("failed", ago(minutes=minutes), count, method="sendInvoice", error=TRACEBACK)
