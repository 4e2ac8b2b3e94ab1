import mmap
import os
import signal
import time
from math import inf

import pytest

from task_coordinator.processor.runtime.shared_state import GRACE, Reason, SharedState


def leased_board(memory=None):
    shared = SharedState(bytearray(SharedState.size(1)) if memory is None else memory, 1)
    shared.good_since, shared.good_until, shared.lease_grace = 10, 100, 2
    return shared


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_slot_that_another_process_is_writing_never_reads_as_overdue():
    shared = leased_board(mmap.mmap(-1, SharedState.size(1)))
    written = {(50 + job, job) for job in range(1, 50)}
    if not (writer := os.fork()):
        while True:
            for deadline, job in written:
                shared.occupy(0, job, job, 20, deadline, 0)
            shared.vacate(0)

    seen, changes, last = set(), 0, None
    deadline = time.monotonic() + 60
    try:
        while changes < 200 and time.monotonic() < deadline:
            if (stop := shared.stop_of(0)) and stop != last:
                seen.add((stop.at, stop.token))
                changes, last = changes + 1, stop
    finally:
        os.kill(writer, signal.SIGKILL)
        os.waitpid(writer, 0)

    assert changes == 200
    assert seen <= written


def test_slot_that_is_half_written_reads_as_empty():
    memories = [bytearray(SharedState.size(1)) for _ in range(2)]
    for job, memory in enumerate(memories, start=1):
        leased_board(memory).occupy(0, job, job, 20, 50 + job, 0)
    old, new = memories
    differences = [n for n in range(len(old)) if old[n] != new[n]]

    torn = [leased_board(new[:cut] + old[cut:]) for cut in differences[1:]]

    assert len(torn) >= 3
    assert [shared.stops() for shared in torn] == [[]] * len(torn)


@pytest.mark.parametrize(
    ("claimed", "deadline", "replaceable_at", "expected"),
    [
        pytest.param(20, 50, 0, (50, 50 + GRACE, Reason.TIMEOUT), id="timeout comes first"),
        pytest.param(20, 500, 0, (100, 102, Reason.LEASE), id="replaceable"),
        pytest.param(20, 500, inf, (500, 500 + GRACE, Reason.TIMEOUT), id="irreplaceable"),
        pytest.param(20, 500, 300, (298, 300, Reason.LEASE), id="a run, until its next tick"),
        pytest.param(3, 500, 0, (5, 7, Reason.LEASE), id="claimed before a lapse"),
    ],
)
def test_job_is_dead_before_another_could_start_in_its_place(
    claimed, deadline, replaceable_at, expected
):
    shared = leased_board()
    shared.lapsed_at = 5

    shared.occupy(0, 1, 7, claimed, deadline, replaceable_at)

    assert shared.stop_of(0)[:3] == expected


def test_order_to_stop_does_not_reach_the_slots_next_job():
    shared = leased_board()
    shared.occupy(0, 1, 7, 20, inf, inf)
    shared.order_stop(shared.stop_of(0), Reason.CANCEL)
    assert shared.stop_of(0).reason is Reason.CANCEL

    shared.occupy(0, 1, 8, 20, inf, inf)

    assert shared.stop_of(0).at == inf
