"""The handlers that JOB_HANDLERS names."""

import os
from typing import Any
from urllib.request import ProxyHandler, build_opener

from task_coordinator.models import Job

from .models import Order

# The suppliers are on loopback, which a proxy from the environment could not reach.
open_url = build_opener(ProxyHandler({})).open


def call_url(job: Job) -> dict[str, Any]:
    """An error status raises, which fails the attempt; a hang is ended by the job's timeout."""
    with open_url(job.params["url"]) as response:
        return {"status": response.status, "body": response.read(1000).decode(errors="replace")}


def flag_order(job: Job) -> str:
    """Runs, as a job of its own, once the last attempt of a `callUrl` job has timed out."""
    Order.objects.filter(pk=job.params["orderId"]).update(needs_attention=True)
    return f"Flagged order {job.params['orderId']} for staff"


def write_receipt(job: Job) -> str:
    order = Order.objects.get(pk=job.params["orderId"])
    order.receipt = f"Thank you for ordering {order.product}, {order.customer}."
    order.save(update_fields=["receipt"])
    return order.receipt


def count_orders(job: Job) -> dict[str, int]:
    """Runs once a tick, however many processors there are. A worker's parent is its processor."""
    return {"orders": Order.objects.count(), "processor": os.getppid()}
