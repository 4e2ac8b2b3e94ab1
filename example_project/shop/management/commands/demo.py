import json
import tempfile
from subprocess import Popen
from typing import Any
from urllib.parse import urlencode
from urllib.request import Request

from django.core.management import BaseCommand, CommandError
from django.db import connection
from django.utils import timezone
from django.utils.crypto import get_random_string

from shop.jobs import open_url
from shop.management.services import Services
from shop.models import Order, Product
from task_coordinator.models import Job
from task_coordinator.values.statuses import FINAL


class Command(BaseCommand):
    help = "Shows a success, a retry, a timeout and a shared schedule, on real processes."

    def handle(self, *args: Any, **options: Any) -> None:
        with tempfile.TemporaryFile() as log:
            try:
                with Services(port=0, output=log) as self.services:
                    self.tour()
            except CommandError:
                log.seek(0)
                self.stderr.write(log.read().decode(errors="replace"))
                raise
            except KeyboardInterrupt:
                raise CommandError("Interrupted.") from None
        self.stdout.write("\nDone. `make serve` shows these jobs in the admin.")

    def tour(self) -> None:
        self.began = timezone.now()
        self.services.start_site()
        processors = [self.services.start("runprocessor", "--processes", "2") for _ in range(2)]
        self.stdout.write(
            f"The shop is at {self.services.url}, on {connection.display_name}, "
            f"with processors {processors[0].pid} and {processors[1].pid}."
        )
        tea, coffee, cocoa = [self.place_order(product) for product in Product]

        self.heading("1. A success: the view calls the tea supplier, a signal writes the receipt")
        self.show("callUrl", tea, expect="succeeded")
        self.show("writeReceipt", tea, expect="succeeded")

        self.heading("2. A retry: the coffee supplier answers the first attempt with a 503")
        self.show("callUrl", coffee, expect="succeeded")

        self.heading("3. A timeout: the cocoa supplier hangs, so handle_timeout flags the order")
        self.show("callUrl", cocoa, expect="timed-out")
        self.show("callUrl:timeout", cocoa, expect="succeeded")

        self.heading("4. A schedule: both processors declare it, and each tick runs in only one")
        self.show_schedule({process.pid: process for process in processors})

    def heading(self, text: str) -> None:
        self.stdout.write(f"\n{text}", self.style.MIGRATE_HEADING)

    def place_order(self, product: Product) -> Order:
        """Submit the shop's form, as a browser would."""
        token = get_random_string(32)
        form = {"customer": "Demo", "product": product.value, "csrfmiddlewaretoken": token}
        cookie = {"Cookie": f"csrftoken={token}"}
        open_url(Request(self.services.url, urlencode(form).encode(), cookie), timeout=30).close()
        return Order.objects.filter(product=product).latest("pk")

    def show(self, method: str, order: Order, expect: str) -> None:
        ended = Job.objects.filter(method=method, params__orderId=order.pk, status__in=FINAL)
        job = self.services.wait_until(ended.last, f"{method} to end")
        outcome = json.dumps(job.result) if job.status == "succeeded" else job.error.split("\n")[0]
        self.stdout.write(
            f"   job {job.pk} {job.method} {job.status} on attempt {job.attempt}: {outcome}"
        )
        if job.status != expect:
            raise CommandError(f"Job {job.pk} should have ended {expect}.")

    def show_schedule(self, processors: dict[int, Popen[bytes]]) -> None:
        runs = Job.objects.filter(
            interval_lock__name="count-orders", status="succeeded", tick__gte=self.began
        ).order_by("tick")
        self.services.wait_until(lambda: runs.count() >= 3, "three ticks")
        before = list(runs.all())
        self.show_runs(before)

        pid = before[-1].result["processor"]
        self.stdout.write(f"   Stopping processor {pid}. The other carries on:")
        # It may be none of ours, if `make serve` is running too.
        if pid in processors:
            self.services.stop(processors[pid])
        later = runs.filter(tick__gt=before[-1].tick)
        self.services.wait_until(lambda: later.count() >= 2, "two more ticks")
        self.show_runs(list(later))

    def show_runs(self, runs: list[Job]) -> None:
        for job in runs:
            self.stdout.write(
                f"   job {job.pk} {job.method} for the tick at {job.tick:%H:%M:%S} "
                f"ran in processor {job.result['processor']}"
            )
