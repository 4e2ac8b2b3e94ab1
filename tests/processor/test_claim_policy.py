"""Which method a worker claims next, how many of its jobs, and what it learns from the answer."""

import pytest

from task_coordinator.config.registry import Handler
from task_coordinator.processor.worker import claim_policy as policy
from task_coordinator.processor.worker.claim_policy import Capacity, Load, MethodState, Supply
from task_coordinator.store.attempts.claiming import LAST_RANK, START, Request, Round
from task_coordinator.store.cluster.limits import Full

NOW = 100
QUICK, SLOW = 0.001, 1.0
LATER = START._replace(rank=0, id=9)


def method(name="a", priority=0, retries=0, options=(), **state):
    handler = Handler(name, print, None, False, retries=retries, **dict(options))
    state = {"supply": Supply.READY, "position": START._replace(rank=-priority), **state}
    return MethodState(handler, **state)


def chosen(*methods, free=1, most=5000, slots=1):
    request = policy.choose(methods, Capacity(free, most), slots, NOW)
    return request and (request.handler.method, request.free, request.most, request.worst_rank)


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        pytest.param(Load(4, 1, 0, 10**6), (3, 2003), id="some slots are free"),
        pytest.param(Load(4, 50, 0, 10**6), (0, 1954), id="prefetched jobs queue"),
        pytest.param(Load(1, 1, 1, 10**6), (1, 2000), id="an outcome waits without its slot"),
        pytest.param(Load(4, 0, 0, 2), (4, 2), id="it is near --max-jobs"),
        pytest.param(Load(4, 0, 0, 0), (0, 0), id="it has reached --max-jobs"),
        pytest.param(Load(1, 2001, 2001, 10**6), (0, 0), id="it can hold no more"),
    ],
)
def test_capacity(load, expected):
    assert policy.capacity(load) == expected


@pytest.mark.parametrize(
    ("methods", "expected"),
    [
        pytest.param([], None, id="nothing"),
        pytest.param([method()], ("a", 1, 1, LAST_RANK), id="alone, down to any priority"),
        pytest.param([method(), method("b", 5)], ("b", 1, 1, 0), id="higher, down to its rival's"),
        pytest.param(
            [method(served_at=2), method("b", served_at=1)], ("b", 1, 1, 0), id="by turns"
        ),
        pytest.param(
            [method(priority=9, supply=Supply.FULL), method("b")],
            ("b", 1, 1, LAST_RANK),
            id="past a full one",
        ),
        pytest.param([method(supply=Supply.RESTING, rests_until=NOW + 1)], None, id="resting"),
        pytest.param(
            [method(supply=Supply.RESTING, rests_until=NOW)], ("a", 1, 1, LAST_RANK), id="rested"
        ),
    ],
)
def test_highest_priority_goes_first_and_equals_take_turns(methods, expected):
    assert chosen(*methods) == expected


@pytest.mark.parametrize(("pace", "free"), [(None, 4), (SLOW, 4), (QUICK, 8)])
def test_slow_jobs_share_the_free_slots_with_their_peers(pace, free):
    assert chosen(method(pace=pace), method("b"), method("c", -1), free=8)[1] == free


@pytest.mark.parametrize(
    ("state", "most"),
    [
        pytest.param({}, 21, id="20 ms of quick retryable jobs"),
        pytest.param({"retries": 0}, 1, id="never an at-most-once job"),
        pytest.param({"options": {"atomic": True}}, 1, id="never an atomic one"),
        pytest.param({"options": {"concurrency": 5}}, 1, id="never a limited one"),
        pytest.param({"pace": None}, 1, id="none before one is measured"),
        pytest.param({"pace": SLOW}, 1, id="no slow one"),
        pytest.param({"prefetch_limit": 3}, 4, id="no more than recent batches call for"),
        pytest.param({"pace": 1e-6}, 1001, id="at most a thousand"),
    ],
)
def test_prefetch(state, most):
    state = {"retries": 1, "pace": QUICK, "prefetch_limit": 10**6, **state}
    assert chosen(method(**state))[1:3] == (1, most)


@pytest.mark.parametrize(
    ("free", "worst_rank", "done", "supply", "rank", "needs_scan"),
    [
        pytest.param(1, 0, Round([1], LATER), Supply.READY, 0, False, id="it resumes"),
        pytest.param(1, LAST_RANK, Round(), Supply.EMPTY, 0, False, id="no job is left"),
        pytest.param(1, 3, Round(), Supply.READY, 4, True, id="lower priorities may be left"),
        pytest.param(0, LAST_RANK, Round(), Supply.READY, 0, False, id="its next may need a slot"),
        pytest.param(1, 3, Round(full=Full(None)), Supply.FULL, 0, False, id="concurrency"),
        pytest.param(1, 3, Round(full=Full(2.5)), Supply.RESTING, 0, False, id="rate limit"),
    ],
)
def test_what_a_round_shows(free, worst_rank, done, supply, rank, needs_scan):
    before = method()
    request = Request(before.handler, free, 1, before.position, worst_rank)
    after = policy.after_round(before, request, done, NOW)
    assert (after.supply, after.position.rank, after.served_at) == (supply, rank, NOW)
    assert after.rests_until == (NOW + 2.5 if supply is Supply.RESTING else 0)
    assert policy.needs_scan(request, done) is needs_scan


@pytest.mark.parametrize(("claimed", "limit"), [(10, 80), (1, 1)])
def test_prefetch_limit_follows_the_last_batch(claimed, limit):
    request = Request(method().handler, 1, 17)
    after = policy.after_round(method(), request, Round([1] * claimed, LATER), NOW)
    assert after.prefetch_limit == limit


@pytest.mark.parametrize(
    ("before", "first", "after"),
    [
        (Supply.EMPTY, LATER, Supply.READY),
        (Supply.FULL, LATER, Supply.READY),
        (Supply.RESTING, LATER, Supply.RESTING),
        (Supply.READY, None, Supply.EMPTY),
    ],
)
def test_what_a_scan_shows(before, first, after):
    assert policy.after_scan(method(supply=before), first).supply is after


@pytest.mark.parametrize(("before", "after"), [(None, 2), (1, 2), (6, 4)])
def test_slowdown_counts_at_once_and_a_speed_up_by_halves(before, after):
    state = policy.after_jobs(method(pace=before, supply=Supply.FULL), [1, 3])
    assert (state.pace, state.supply) == (after, Supply.READY)


def test_hand_back_stops_the_prefetch():
    assert chosen(policy.after_hand_back(method(retries=1, pace=QUICK)))[2] == 1
