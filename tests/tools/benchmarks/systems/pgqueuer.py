"""pgqueuer on asyncpg and uvloop, with its default, logged tables."""

import functools
import json
from dataclasses import dataclass
from datetime import timedelta

from .base import System, database_url, query


@functools.cache
def client():
    import asyncpg
    import uvloop
    from pgqueuer import Queries

    run = uvloop.new_event_loop().run_until_complete
    return run, Queries.from_asyncpg_connection(run(asyncpg.connect(database_url())))


@dataclass(frozen=True)
class PgQueuer(System):
    slots: int = 0  # no limit
    batch: int = 10

    name = package = table = "pgqueuer"
    unfinished = "true"  # It deletes a finished job's row.

    @property
    def label(self):
        return f"pgqueuer, batch {self.batch}"

    def install(self):
        super().install()
        run, queries = client()
        run(queries.install())
        run(queries.optimize_autovacuum())

    def serve(self):
        from pgqueuer import QueueManager

        run, queries = client()
        manager = QueueManager(queries)
        manager.entrypoint("work")(self._handler())
        run(manager.run(batch_size=self.batch, max_concurrent_tasks=self.slots))

    def _handler(self):
        from ..project import work

        async def noop(job):
            work.noop(json.loads(job.payload)["n"])

        async def async_wait(job):
            await work.async_wait(json.loads(job.payload)["n"])

        async def fail(job):
            work.fail(json.loads(job.payload)["n"])

        async def write(job):
            await write_in_thread(json.loads(job.payload)["n"])

        if self.handler == "write":
            import django
            from asgiref.sync import sync_to_async

            django.setup()
            write_in_thread = sync_to_async(work.write, thread_sensitive=False)
        return {"noop": noop, "async_wait": async_wait, "fail": fail, "write": write}[self.handler]

    def add(self, params, delay=None):
        run, queries = client()
        after = None if delay is None else timedelta(seconds=delay)
        run(queries.enqueue("work", json.dumps(params).encode(), execute_after=after))

    def add_each(self, many):
        run, queries = client()

        async def add_all():
            for params in many:
                await queries.enqueue("work", json.dumps(params).encode())

        run(add_all())

    def add_many(self, many):
        run, queries = client()
        payloads = [json.dumps(params).encode() for params in many]
        run(queries.enqueue(["work"] * len(many), payloads, [0] * len(many)))

    def ended_as_expected(self):
        status = "exception" if self.handler == "fail" else "successful"
        return query("SELECT count(*) FROM pgqueuer_log WHERE status = %s", [status])[0][0]
