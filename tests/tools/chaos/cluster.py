"""PostgreSQL, a producer and several hosts. Each reaches the database through its own proxy."""

import contextlib
import itertools
import os
import shutil
import signal
import sys
import threading
from importlib.util import find_spec

import psycopg

from tests.support import ledger, wait_until
from tests.support.postgres import Postgres
from tests.support.processes import Process
from tests.support.proxy import Proxy
from tests.support.sites import IMPORT_ROOT

from .evidence import Exit
from .project import trail

#: The worker processes of each host, and the slots of each worker.
SHAPES = [(2, 1), (2, 8), (1, 12), (1, 6)]
TIMEOUT = 60
TINY_BATCH = 3


class Host:
    """Runs one processor, and starts another when that has gone, as a service manager would."""

    def __init__(self, cluster, processes, slots):
        self.cluster, self.processes, self.slots = cluster, processes, slots
        self.proxy = cluster.enter_context(Proxy(cluster.postgres))
        #: Held by the fault that is busy with its processes, and with its network.
        self.machine, self.network = threading.Lock(), threading.Lock()
        self.processor = None

    def start(self):
        flags = ["--processes", self.processes, "--concurrency", self.slots]
        self.processor = self.cluster.launch(self.proxy, "django", "runprocessor", *flags)
        self.cluster.processors[self.processor] = self

    def revive(self):
        if self.processor is None or self.processor.returncode is not None:
            self.start()

    def wait_until_serving(self):
        def is_serving():
            self.revive()
            return self.processor.is_serving()

        wait_until(is_serving, TIMEOUT, f"{self.processor} to serve", interval=0.1)

    def dismiss(self, expected_code):
        """Gives up the processor, which is about to be killed or stopped, and returns it."""
        processor, self.processor = self.processor, None
        self.cluster.expected_codes[processor] = expected_code
        return processor


class Cluster(contextlib.ExitStack):
    def __init__(self, directory, batch_size=TINY_BATCH):
        super().__init__()
        self.directory, self._batch_size = directory, batch_size
        self.ledger = ledger.Ledger(directory / "producer.ledger")
        self.trail = directory / "handlers.ledger"
        self.trail.touch()
        # A copy can be sabotaged, and stays the same for every restart while the source is edited.
        self.package = directory / "task_coordinator"
        shutil.copytree(find_spec("task_coordinator").submodule_search_locations[0], self.package)
        self.processors, self.expected_codes, self.freezes = {}, {}, []
        self.database, self.producer_network = threading.Lock(), threading.Lock()
        self._numbers = itertools.count(1)

    def set_up(self):
        self.postgres = self.enter_context(Postgres())
        self.producer_proxy = self.enter_context(Proxy(self.postgres))
        self.hosts = [Host(self, *shape) for shape in SHAPES]
        migrate = self.launch(self.postgres, "django", "migrate")
        assert migrate.wait(TIMEOUT) == 0, migrate.output

    def start_processors(self):
        for host in self.hosts:
            host.revive()
        for host in self.hosts:
            host.wait_until_serving()

    def start_producer(self, *arguments):
        producer = self.launch(
            self.producer_proxy, "tests.tools.chaos.project.producer", *arguments
        )
        producer.wait_for(lambda: self.ledger.count("producing"), TIMEOUT)
        return producer

    def stop_processors(self):
        """Returns how each processor of the whole run has ended."""
        for host in self.hosts:
            host.dismiss(0).signal(signal.SIGTERM)
        with contextlib.suppress(AssertionError):  # The checker names those that still run.
            wait_until(lambda: None not in [p.returncode for p in self.processors], TIMEOUT)
        return [
            Exit(process.pid, process.returncode, self.expected_codes.get(process), process.output)
            for process in self.processors
        ]

    def launch(self, via, module, *arguments):
        environment = {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": "tests.tools.chaos.project.settings",
            "PYTHONPATH": os.pathsep.join([str(self.directory), str(IMPORT_ROOT)]),
            "PYTHONUNBUFFERED": "1",
            "CHAOS_PORT": str(via.port),
            "TEST_BATCH_SIZE": str(self._batch_size),
            ledger.ENVIRONMENT_VARIABLE: str(self.ledger.path),
            trail.ENVIRONMENT_VARIABLE: str(self.trail),
        }
        log = self.directory / f"process_{next(self._numbers)}.log"
        command = [sys.executable, "-m", module, *arguments]
        return self.enter_context(Process(command, log, cwd=self.directory, env=environment))

    def ask(self, query, *params):
        """The first column of the rows, or None while the database is down."""
        try:
            with self.postgres.connect(connect_timeout=5) as connection:
                return [row[0] for row in connection.execute(query, params)]
        except psycopg.OperationalError:
            return None
