"""Middleware, and that nothing passes from one job to the next."""

import pytest
from django.db import connection

from task_coordinator import Processor, schedule
from tests.support import wait_for_status, wait_until
from tests.testapp.unruly import entry

UNTOUCHED = {
    "zone": "UTC",
    "language": "en-us",
    "tenant": None,
    "queries": 0,
    "notes": 0,
    "autocommit": True,
}


def test_nothing_leaks_to_the_next_job(slot):
    slot.serve(mess=slot.entry("make_a_mess"), look=slot.entry("look_around"))

    for leave in ("nothing", "atomic", "manual", "begin", "broken", "closed"):
        wait_for_status(schedule("mess", {"leave": leave}), "succeeded")
        look = wait_for_status(schedule("look"), "succeeded", "failed")
        assert look.result == UNTOUCHED, (leave, look.error)


@pytest.mark.postgres
def test_connection_is_kept_until_the_server_closes_it(slot):
    slot.serve(pid=slot.entry("backend_pid"))
    first, second = (wait_for_status(schedule("pid"), "succeeded").result for _ in range(2))
    assert first == second

    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_terminate_backend(%s, 10000)", [first])

    assert wait_for_status(schedule("pid"), "succeeded", "failed").result not in (None, first)


def test_middleware_surrounds_every_handler_call_in_order(slot, site, ledger):
    paths = ["tests.testapp.unruly.outer", "tests.testapp.unruly.inner"]
    site.configure(TASK_COORDINATOR={"MIDDLEWARE": paths})
    slot.serve(
        look=slot.entry("look_around"),
        fail=slot.entry("fail", handle_failure="tests.testapp.handlers.echo"),
    )

    def events(job):
        return [entry.event for entry in ledger.entries(job=job)]

    good = wait_for_status(schedule("look", {"tenant": "acme"}), "succeeded")
    assert good.result["tenant"] == "acme"
    assert events(good) == ["enter outer", "enter inner", "start", "end", "leave outer"]

    bad = wait_for_status(schedule("fail"), "failed")
    assert ledger.wait("outer saw", bad).data == {"error": "RuntimeError"}
    assert events(wait_for_status(bad.follow_ups.get(), "succeeded")) == events(good)

    refused = wait_for_status(schedule("look", {"refuse": True}), "failed")
    assert "No such tenant" in refused.error
    assert "start" not in events(refused)


def test_handler_that_leaves_its_own_task_cancelled_keeps_no_slot(site, ledger):
    site.configure(JOB_HANDLERS={"odd": entry("cancel_itself")})
    jobs = [schedule("odd"), schedule("odd")]

    processor = Processor().start()
    try:
        wait_until(lambda: all(job.wait("20s").status == "succeeded" for job in jobs))
    finally:
        processor.stop("0s")
