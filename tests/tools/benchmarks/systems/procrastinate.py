"""procrastinate on uvloop, without its Django app, whose middleware adds work to every job."""

import functools
from dataclasses import dataclass

from .base import System, database_url


def make_app(connector):
    import procrastinate

    from ..project import work

    app = procrastinate.App(connector=connector)

    # Async, which spares it a trip to a thread.
    @app.task(name="noop")
    async def noop(n):
        work.noop(n)

    @app.task(name="write")
    def write(n):
        work.write(n)

    return app


@functools.cache
def client():
    from procrastinate import SyncPsycopgConnector

    return make_app(SyncPsycopgConnector(conninfo=database_url(), min_size=1)).open()


@dataclass(frozen=True)
class Procrastinate(System):
    name = package = "procrastinate"
    table = "procrastinate_jobs"
    unfinished = "status IN ('todo', 'doing')"
    succeeded = "status = 'succeeded'"

    def install(self):
        super().install()
        client().schema_manager.apply_schema()

    def serve(self):
        import django
        import uvloop
        from procrastinate import PsycopgConnector

        if self.handler == "write":
            django.setup()
        app = make_app(PsycopgConnector(conninfo=database_url(), min_size=min(self.slots + 1, 10)))

        async def run():
            async with app.open_async():
                await app.run_worker_async(concurrency=self.slots)

        uvloop.run(run())

    def add(self, params, delay=None):
        task = client().tasks[self.handler]
        if delay is not None:
            task = task.configure(schedule_in={"seconds": delay})
        task.defer(**params)

    def add_many(self, many):
        client().tasks[self.handler].batch_defer(*many)
