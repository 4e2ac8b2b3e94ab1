"""`slot` runs a test in each kind of slot. Those that need a process are slow."""

import contextlib

import pytest

from task_coordinator import Processor, schedule
from tests.testapp.unruly import entry

KINDS = [
    "embedded thread",
    "embedded task",
    *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("main thread", "thread", "task")),
]


class Slot(contextlib.ExitStack):
    def __init__(self, kind, site, ledger):
        super().__init__()
        self.kind, self._site, self._ledger = kind, site, ledger

    def entry(self, name, **options):
        return entry(f"async_{name}" if "task" in self.kind else name, **options)

    def serve(self, **handlers):
        """Start a processor that runs these methods in one slot of the kind."""
        self._site.configure(JOB_HANDLERS={**handlers, "occupy": entry("hold")})
        if "embedded" in self.kind:
            self.callback(Processor().start().stop, "0s")
        elif self.kind == "thread":
            occupier = schedule("occupy", {"gate": "never"}, priority=100)
            self._site.start("--processes", "1", "--concurrency", "2")
            self._ledger.wait("start", occupier)
        else:
            self._site.start("--processes", "1")


@pytest.fixture(params=KINDS)
def slot(request, site, ledger):
    with Slot(request.param, site, ledger) as slot:
        yield slot
