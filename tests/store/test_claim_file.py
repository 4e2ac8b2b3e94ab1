"""claim.sql is the claim, and runs in psql as it is."""

import re
import subprocess

from django.db import connection

from task_coordinator import schedule
from task_coordinator.store.attempts.claiming import CLAIM_FILE
from task_coordinator.values.statuses import Status

from .driver import statuses


def test_claim_runs_in_psql(postgres, background):
    job = schedule("echo")
    script = CLAIM_FILE.read_text().replace("sendInvoice", "echo")
    psql = [
        postgres.bin / "psql",
        "--set=ON_ERROR_STOP=1",
        postgres.url(connection.settings_dict["NAME"]),
    ]

    subprocess.run(psql, input=script, text=True, check=True)
    assert statuses(job) == ["ready"]

    script = script.replace("processor 0", f"processor {background.claimant.processor}")
    subprocess.run(psql, input=script, text=True, check=True)
    assert statuses(job) == ["running"]


def test_claim_goes_from_ready_to_running():
    words = re.findall(r"status = '(\w+)'", CLAIM_FILE.read_text())
    assert words == [Status.READY, Status.RUNNING]
