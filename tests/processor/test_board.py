import mmap
import os
import time
from math import inf

import pytest

from task_coordinator.processor.board import GRACE, Board, Reason


def leased_board(memory=None):
    board = Board(bytearray(Board.size(1)) if memory is None else memory, 1)
    board.good_since, board.good_until, board.lease_grace = 10, 100, 2
    return board


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_slot_that_another_process_is_writing_never_reads_as_overdue():
    board = leased_board(mmap.mmap(-1, Board.size(1)))
    until = time.monotonic() + 0.5
    if not (writer := os.fork()):
        try:
            while time.monotonic() < until:
                for job in range(1, 100):
                    board.occupy(0, job, 7, 20, 50, 0)
                board.vacate(0)
        finally:
            os._exit(0)

    seen = set()
    while not os.waitpid(writer, os.WNOHANG)[0]:
        seen.update((stop.at, stop.token) for _ in range(100) for stop in board.stops())

    assert seen <= {(50, 7)}


@pytest.mark.parametrize(
    ("claimed", "deadline", "needed_by", "expected"),
    [
        pytest.param(20, 50, 0, (50, 50 + GRACE, Reason.TIMEOUT), id="timeout comes first"),
        pytest.param(20, 500, 0, (100, 102, Reason.LEASE), id="replaceable"),
        pytest.param(20, 500, inf, (500, 500 + GRACE, Reason.TIMEOUT), id="irreplaceable"),
        pytest.param(20, 500, 300, (298, 300, Reason.LEASE), id="a run, until its next tick"),
        pytest.param(3, 500, 0, (5, 7, Reason.LEASE), id="claimed before a lapse"),
    ],
)
def test_job_is_dead_before_another_could_start_in_its_place(
    claimed, deadline, needed_by, expected
):
    board = leased_board()
    board.lapsed_at = 5

    board.occupy(0, 1, 7, claimed, deadline, needed_by)

    assert board.stop_of(0)[:3] == expected


def test_order_to_stop_does_not_reach_the_slots_next_job():
    board = leased_board()
    board.occupy(0, 1, 7, 20, inf, inf)
    board.order_stop(board.stop_of(0), Reason.CANCEL)
    assert board.stop_of(0).reason is Reason.CANCEL

    board.occupy(0, 1, 8, 20, inf, inf)

    assert board.stop_of(0).at == inf
