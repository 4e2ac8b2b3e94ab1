"""Pruning never stands between an incident and its record."""

import os
import signal

from django.utils import timezone

from task_coordinator import schedule
from tests.support import handler, wait_for_status
from tests.support.factories import JobFactory

SLOW_RECEIVER = """
import time
from django.db.models.signals import pre_delete
from tests.support.ledger import record

def archive(**_):
    record("pruning")
    time.sleep(0.2)

pre_delete.connect(archive)

def handle(job):
    pass
"""


def test_slow_delete_receiver_delays_neither_recovery_nor_a_cancel(site, ledger):
    long_ago = timezone.now().replace(year=2000)
    JobFactory.create_batch(200, method="hold", status="succeeded", finished_at=long_ago)
    site.write_module("archiving", SLOW_RECEIVER)
    site.configure(JOB_HANDLERS={"hold": handler("hold")})
    crashing, cancelled = schedule("hold"), schedule("hold")
    handlers = {"hold": handler("hold"), "import": "archiving.handle"}
    site.start("--processes", "2", settings={"JOB_HANDLERS": handlers})
    worker = ledger.wait("start", crashing).pid
    ledger.wait("start", cancelled)
    before = ledger.wait("pruning") and ledger.count("pruning")

    os.kill(worker, signal.SIGKILL)
    wait_for_status(crashing, "timed-out")
    cancelled.cancel()
    wait_for_status(cancelled, "cancelled")

    assert ledger.count("pruning") - before < 15
