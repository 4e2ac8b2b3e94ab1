"""The rig's faults are real: a test that relies on one cannot pass because nothing happened."""

import select
import signal
import time
from contextlib import closing
from datetime import timedelta

import psutil
import psycopg
import pytest

from task_coordinator import schedule
from tests.support import (
    SUPERVISOR,
    TO_CLIENT,
    TO_SERVER,
    handler,
    holds_for,
    is_alive,
    wait_for_status,
    wait_until,
)
from tests.support.factories import IntervalLockFactory, JobFactory
from tests.testapp.models import Note

ROLES = ["dispatcher", "heartbeat", "listener"]
FAMILY = """
import multiprocessing, os, time

def work():
    os.setpgid(0, 0)
    print("working")
    time.sleep(600)

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=work).start()
"""


def connect(proxy, role):
    return psycopg.connect(
        host=proxy.host,
        port=proxy.port,
        user="postgres",
        application_name=f"task_coordinator {role}",
        autocommit=True,
    )


def has_reply(connection):
    return bool(select.select([connection], [], [], 0)[0])


def test_child_shares_the_settings_database_and_ledger(site, ledger, settings):
    site.configure(GREETING="hello")
    script = site.python("""
        from django.conf import settings
        from tests.support.ledger import record
        from tests.testapp.models import Note

        Note.objects.create(text=settings.GREETING)
        record("wrote")
    """)
    assert script.wait() == 0
    assert Note.objects.get().text == settings.GREETING == "hello"
    assert ledger.wait("wrote").pid == script.pid


def test_processor_runs_the_rows_that_the_factories_make(site, ledger):
    job = JobFactory(params={"n": 1})
    lock = IntervalLockFactory(interval=timedelta(milliseconds=200))
    processor = site.start("--processes", "2")
    workers = [worker.pid for worker in processor.workers()]
    assert len(workers) == 2
    assert wait_for_status(job, "succeeded").result == {"n": 1}
    assert ledger.wait("start", job).pid in workers
    wait_until(lock.runs.filter(status="succeeded").exists)
    assert processor.stop() == 0


def test_proxy_knows_a_processors_connections_by_role(site, proxy, ledger):
    site.configure(JOB_HANDLERS={"hold": handler("hold")})
    site.start("--processes", "1", via=proxy)
    job = schedule("hold", {})
    ledger.wait("start", job)
    wait_until(lambda: {link.role for link in proxy.links()} >= set(ROLES))
    ledger.open_gate()
    wait_for_status(job, "succeeded")


def test_orphans_are_found_frozen_and_killed(site):
    family = site.python(FAMILY)
    family.wait_for_output("working")
    family.kill(SUPERVISOR)
    assert family.wait() == -signal.SIGKILL
    [worker] = family.workers()
    family.freeze()
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    site.close()
    assert not is_alive(worker)


def test_commits_and_the_test_connection_survive_a_crash(postgres):
    Note.objects.create(text="kept")
    postgres.crash()
    with pytest.raises(psycopg.OperationalError):
        postgres.connect()
    postgres.start()
    assert "automatic recovery" in postgres.log
    assert Note.objects.get().text == "kept"


def test_proxy_delays(proxy):
    with connect(proxy, "dispatcher") as connection:
        proxy.delay(0.2, direction=TO_CLIENT)
        start = time.monotonic()
        connection.execute("SELECT 1")
        assert time.monotonic() - start >= 0.2


def test_proxy_drops_only_the_chosen_role_until_healed(proxy):
    with connect(proxy, "listener") as listener, connect(proxy, "heartbeat") as heartbeat:
        listener.execute("LISTEN news")
        fault = proxy.drop("listener", TO_CLIENT)
        heartbeat.execute("NOTIFY news")
        wait_until(lambda: fault.hits)
        holds_for(lambda: not has_reply(listener), 0.1)
        proxy.heal()
        wait_until(lambda: has_reply(listener))


def test_statement_held_by_the_proxy_can_commit_after_its_client_was_cut(proxy, postgres):
    with closing(connect(proxy, "dispatcher")) as client, postgres.connect() as witness:
        witness.execute("LISTEN news")
        fault = proxy.drop(direction=TO_SERVER, after=b"NOTIFY")
        client.execute("SELECT 1")
        client.pgconn.send_query(b"NOTIFY news")
        wait_until(lambda: fault.hits)
        assert proxy.cut("dispatcher", TO_CLIENT) == 1
        wait_until(lambda: has_reply(client))
        assert not has_reply(witness)
        proxy.heal()
        assert next(witness.notifies(timeout=10, stop_after=1)).channel == "news"


def test_proxy_cuts_and_refuses(proxy):
    with connect(proxy, "dispatcher") as connection:
        proxy.refuse()
        proxy.cut()
        with pytest.raises(psycopg.OperationalError):
            connection.execute("SELECT 1")
    with pytest.raises(psycopg.OperationalError):
        connect(proxy, "dispatcher")
    proxy.heal()
    connect(proxy, "dispatcher").close()


def test_pgbouncer_shares_sessions_between_clients(pgbouncer):
    with pgbouncer.connect() as one, pgbouncer.connect() as another:
        backends = [c.execute("SELECT pg_backend_pid()").fetchone() for c in (one, another)]
    assert backends[0] == backends[1]
