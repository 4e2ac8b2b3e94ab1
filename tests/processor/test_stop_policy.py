"""When a job is stopped, when its worker is killed, and when a worker ends."""

from math import inf

import pytest

from task_coordinator.processor.runtime.phases import Facts, Phase, phase_of
from task_coordinator.processor.runtime.stop_policy import (
    GRACE,
    LeaseTimes,
    Run,
    Stop,
    StopOrder,
    StopReason,
    StuckWorker,
    kill_time,
    stop_of,
)

LEASE = LeaseTimes(good_since=10, good_until=100, lapsed_at=5, grace=2)
RUN = Run(slot=0, job=1, token=7, claimed=20, deadline=500, replaceable_at=inf)
CANCELLED, TAKEN = StopOrder(StopReason.CANCEL, 30), StopOrder(StopReason.LEASE, 30)
NOW = 60


@pytest.mark.parametrize(
    ("run", "abort_at", "order", "expected"),
    [
        pytest.param(
            {"deadline": 50, "replaceable_at": 0},
            inf,
            None,
            (50, 52, StopReason.TIMEOUT),
            id="timeout comes first",
        ),
        pytest.param(
            {"replaceable_at": 0}, inf, None, (100, 102, StopReason.LEASE), id="replaceable"
        ),
        pytest.param({}, inf, None, (500, 502, StopReason.TIMEOUT), id="irreplaceable"),
        pytest.param(
            {"replaceable_at": 300},
            inf,
            None,
            (298, 300, StopReason.LEASE),
            id="until its next tick",
        ),
        pytest.param(
            {"claimed": 3, "replaceable_at": 0},
            inf,
            None,
            (5, 7, StopReason.LEASE),
            id="claimed before a lapse",
        ),
        pytest.param({}, 40, None, (40, 42, StopReason.SHUTDOWN), id="shutdown"),
        pytest.param({}, 40, CANCELLED, (30, 32, StopReason.CANCEL), id="cancelled"),
        pytest.param(
            {"replaceable_at": 0}, inf, TAKEN, (30, 32, StopReason.LEASE), id="claim taken"
        ),
        pytest.param({}, inf, TAKEN, (500, 502, StopReason.TIMEOUT), id="taken, but irreplaceable"),
    ],
)
def test_job_is_dead_before_another_could_start_in_its_place(run, abort_at, order, expected):
    assert stop_of(RUN._replace(**run), LEASE, abort_at, order)[:3] == expected


@pytest.mark.parametrize(
    ("changes", "replaced_at", "expected"),
    [
        pytest.param({"slots": 1, "was_draining": False}, inf, NOW, id="it has no other slot"),
        pytest.param({"running": 3}, inf, inf, id="other jobs are running"),
        pytest.param({"running": 3}, NOW, NOW, id="another may start in the job's place"),
        pytest.param({"was_draining": False}, inf, inf, id="it may just be starting a job"),
        pytest.param({"has_outcomes": True}, inf, NOW + GRACE, id="it has outcomes to save"),
        pytest.param({}, inf, NOW, id="nothing else is left"),
    ],
)
def test_stuck_worker_is_killed_once_that_harms_no_other_job(changes, replaced_at, expected):
    overdue = [Stop(50, 52, StopReason.TIMEOUT, RUN, replaced_at)]
    worker = StuckWorker(overdue, slots=8, running=1, was_draining=True, has_outcomes=False)
    assert kill_time(worker._replace(**changes), NOW) == expected


@pytest.mark.parametrize(
    ("facts", "phase"),
    [
        ("", Phase.SERVING),
        ("is_database_away", Phase.SERVING),
        ("is_told_to_drain", Phase.DRAINING),
        ("is_told_to_drain is_database_away is_busy", Phase.DRAINING),
        ("is_told_to_drain is_database_away", Phase.DONE),
        ("is_told_to_drain has_drained", Phase.DONE),
        ("has_crashed has_drained", Phase.CRASHED),
    ],
)
def test_worker_ends_once_it_holds_nothing(facts, phase):
    assert phase_of(Facts(*(name in facts.split() for name in Facts._fields))) is phase
