"""Celery on Redis, for reference: it stores no outcome, and Redis syncs no job to disk."""

import functools
import os
import time
from dataclasses import dataclass

from tests.support.waiting import wait_until

from .base import POLL, System


@functools.cache
def celery_app():
    from celery import Celery

    from ..project import work

    app = Celery(broker=os.environ["BENCH_REDIS"])
    app.conf.update(task_ignore_result=True, worker_prefetch_multiplier=64)

    @app.task(name="noop")
    def noop(n):
        work.noop(n)

    return app


@functools.cache
def broker():
    import redis

    return redis.Redis.from_url(os.environ["BENCH_REDIS"])


@dataclass(frozen=True)
class Celery(System):
    name = package = "celery"
    label = "Celery on Redis"
    storage = "redis"

    def serve(self):
        # The solo pool runs tasks in the process that fetches them, with no pipe between.
        quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        options = ["--pool=solo", "--concurrency=1", f"--hostname={os.getpid()}@bench"]
        celery_app().worker_main(["worker", *options, *quiet])

    def add(self, params, delay=None):
        celery_app().tasks[self.handler].apply_async(kwargs=params, countdown=delay)

    def analyze(self):
        pass

    def stored(self):
        return broker().llen("celery") + broker().hlen("unacked")

    def wait_finished(self):
        wait_until(lambda: not self.stored(), 30, "Redis to empty", interval=POLL)
        return time.time()

    def ended_as_expected(self):
        return None
