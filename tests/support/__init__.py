"""The test rig: real databases, real processes and real faults, all on loopback.

    pytest tests/test_x.py                      on a throwaway PostgreSQL, one per xdist worker
    pytest tests/test_x.py --database sqlite    on a SQLite file, with startproject's settings

Markers. `postgres` and `sqlite` tests are deselected on the other database. `make test` leaves out
`slow` (run by `tox -e slow`) and `browser` (`tox -e browser`), and on SQLite also `processes`
(`tox -e newest`). The `postgres`, `proxy` and `pgbouncer` fixtures imply `postgres`, `pgbouncer`
implies `slow`, and `site` implies `processes`. A test that needs no database runs once, with the
PostgreSQL tests. A test has 120 s unless it is marked `timeout(n)`.
`django_db(databases=["default", "other"])` gives a second database.

A test with real processes:

    def test_job_of_a_killed_worker_times_out(site, ledger):
        site.configure(JOB_HANDLERS={"hold": handler("hold", retries=0)})
        job = schedule("hold", {})
        processor = site.start("--processes", "1")
        os.kill(ledger.wait("start", job).pid, signal.SIGKILL)
        wait_for_status(job, "timed-out")
        assert processor.stop() == 0

site (sites.py; implies `transactional_db`)
    configure(**settings)       for this process and for those started later; values must pickle
    start(*flags, via=proxy, settings={...})    `runprocessor`, returned once it is serving
    burst(*flags)               `runprocessor --burst`, which must exit 0
    manage("jobstatus"), spawn(...)             any command: run to its end, or in the background
    python(source)              a script with Django set up, in the background
    write_module(name, source)  a module that only the site's processes can import
process (processes.py; killed after the test, its output shown on failure)
    pid, output, returncode, workers(), tree(), wait(), wait_for_output(text), stop()
    signal(signum, to), kill(to), freeze(to), thaw(to)      to: SUPERVISOR, WORKERS, GROUP or TREE
ledger (ledger.py; works without `site` too)
    entries(event, job), count(...), wait(event, job, count=1), peak(), open_gate(name)
    The handlers in tests/testapp/handlers.py write "start" and "end". Give your own `@recorded`,
    in a module of their own under tests/testapp/. tests.testapp.models.Note takes their writes.
postgres (postgres.py): the server under the test database
    stop(), crash(), start(), restart(), connect(database), create_database(name), log
proxy (proxy.py): pass it as `via=`
    delay(seconds), drop(), cut(), refuse(), heal(); by role and by direction
pgbouncer (pgbouncer.py): in transaction mode; pass it as `via=`

Rows come from `tests.support.factories`. Wait with `wait_until`, `wait_for_status` and `holds_for`,
and race with `concurrently`. The `small_batches` fixture (batches.py) shrinks every batch size, so
that a few rows pass it. `assert_settles` (settling.py) checks that a processor has gone idle.
"""

from .processes import GROUP, SUPERVISOR, TREE, WORKERS, is_alive
from .proxy import TO_CLIENT, TO_SERVER
from .sites import concurrently, handler
from .waiting import holds_for, wait_for_status, wait_until

__all__ = [
    "GROUP",
    "SUPERVISOR",
    "TO_CLIENT",
    "TO_SERVER",
    "TREE",
    "WORKERS",
    "concurrently",
    "handler",
    "holds_for",
    "is_alive",
    "wait_for_status",
    "wait_until",
]
