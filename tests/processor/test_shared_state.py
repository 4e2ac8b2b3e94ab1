import mmap
import os
import signal
import time
from math import inf

import pytest

from task_coordinator.processor.runtime.shared_state import SharedState
from task_coordinator.processor.runtime.stop_policy import LeaseTimes, StopReason


def leased_state(memory=None):
    shared = SharedState(bytearray(SharedState.size(1)) if memory is None else memory, 1)
    shared.publish_lease(LeaseTimes(good_since=10, good_until=100, grace=2))
    return shared


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_slot_that_another_process_is_writing_never_reads_as_overdue():
    shared = leased_state(mmap.mmap(-1, SharedState.size(1)))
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
                seen.add((stop.at, stop.run.token))
                changes, last = changes + 1, stop
    finally:
        os.kill(writer, signal.SIGKILL)
        os.waitpid(writer, 0)

    assert changes == 200
    assert seen <= written


def test_slot_that_is_half_written_reads_as_empty():
    memories = [bytearray(SharedState.size(1)) for _ in range(2)]
    for job, memory in enumerate(memories, start=1):
        leased_state(memory).occupy(0, job, job, 20, 50 + job, 0)
    old, new = memories
    differences = [n for n in range(len(old)) if old[n] != new[n]]

    torn = [leased_state(new[:cut] + old[cut:]) for cut in differences[1:]]

    assert len(torn) >= 3
    assert [shared.stops() for shared in torn] == [[]] * len(torn)


def test_order_to_stop_does_not_reach_the_slots_next_job():
    shared = leased_state()
    shared.occupy(0, 1, 7, 20, inf, inf)
    shared.order_stop(shared.stop_of(0).run, StopReason.CANCEL)
    assert shared.stop_of(0).reason is StopReason.CANCEL

    shared.occupy(0, 1, 8, 20, inf, inf)

    assert shared.stop_of(0).at == inf
