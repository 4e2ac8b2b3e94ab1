"""The checker, on small made-up ledgers: each wrong one beside a right one that is much like it."""

from collections import Counter

import pytest

from .checks import CHECKS, guarantees, judge, options, overlaps
from .evidence import Attempt, Evidence, Exit, Freeze, Job, Run, Transaction, read_trail
from .project.methods import RATE
from .project.trail import ENTRY, Event

SECOND = 1_000_000
LOST = "Timed out: its processor died, or lost its lease."
KILLED = "Timed out: its worker process was killed by signal 9 (SIGKILL)."


def job(pk=1, method="plain", status="succeeded", attempt=1, params=None, **fields):
    return Job(pk, method, status, attempt, params or {}, processor=100, worker=1, **fields)


def run(start, end=None, job=1, attempt=1, pid=101, event=Event.RETURNED):
    return Run(job, attempt, pid, start, start, end or start + 1, event)


def attempt(number=1, status="timed-out", error=LOST, start=0, end=50):
    return Attempt(number, status, error, start, end)


def objections(check, jobs, runs=(), **rest):
    evidence = Evidence({job.id: job for job in jobs}, [*runs], slots={100: 2}, **rest)
    return "\n".join(judge(check, evidence).objections)


@pytest.mark.parametrize("check", CHECKS)
def test_no_check_passes_on_nothing(check):
    assert judge(check, Evidence()).verdict == "UNTESTED"


def test_killed_run_lasts_until_its_last_sign_of_life():
    entries = [(Event.OVERRUN, 7, 2, 101, 0, 9), (Event.START, 7, 2, 101, 10, 8)]
    entries += [(Event.ALIVE, 7, 2, 101, 10, at) for at in (30, 50)]
    data = b"".join(ENTRY.pack(*entry) for entry in entries)
    assert read_trail(data) == ([Run(7, 2, 101, 8, 10, 50, Event.ALIVE)], [(7, 9)])


@pytest.mark.parametrize(
    ("fate", "is_noted", "right"),
    [
        ("committed", True, 2),
        ("rolled back", False, 0),
        ("unknown", True, 2),
        ("unknown", False, 0),
    ],
)
@pytest.mark.parametrize("stored", [0, 1, 2])
def test_transaction_leaves_all_its_jobs_or_none(fate, is_noted, right, stored):
    jobs = [job(pk, params={"batch": 5}) for pk in range(stored)]
    jobs += [job(9, "idempotent", idempotency_key="k")] if right else []
    rest = {"transactions": [Transaction(5, fate, 2, "k")], "notes": {None: [5] * is_noted}}
    assert bool(objections(guarantees.transactions, jobs, **rest)) == (stored != right)


def test_run_needs_a_row_and_a_key_has_one_job():
    assert "has no row" in objections(guarantees.transactions, [], [run(0)])
    twins = [job(pk, "idempotent", idempotency_key="k") for pk in (1, 2)]
    committed = [Transaction(5, "committed", 0, "k")]
    assert "k has 2 jobs" in objections(guarantees.transactions, twins, transactions=committed)


@pytest.mark.parametrize("early", [0, 1])
def test_start_is_never_early(early):
    start, snoozed = SECOND - early, run(0, 800_000, event=Event.SNOOZED)
    for subject, runs in [
        (job(params={"due": SECOND}), [run(start)]),
        (job(tick=SECOND), [run(start)]),
        (job(history=[attempt(end=900_000)]), [run(start, attempt=2)]),
        (job(), [snoozed, run(start)]),
    ]:
        assert ("1 µs early" in objections(guarantees.due_times, [subject], runs)) == early


def test_only_retries_snooze_and_retry_add_starts():
    check, twice = guarantees.starts, [run(0), run(10, attempt=2)]
    assert "started 2 times, and may 1" in objections(check, [job(attempt=2)], twice)
    assert not objections(check, [job(method="retryable", attempt=2)], twice)
    assert not objections(check, [job(attempt=2)], twice, requests=Counter([("retry", 1)]))
    assert not objections(check, [job()], [run(0, event=Event.SNOOZED), run(10)])
    assert "counts 1 attempts" in objections(check, [job(method="retryable")], [run(0), run(10)])


@pytest.mark.parametrize(
    ("status", "objection"),
    [
        *[(status, "never ended") for status in ("scheduled", "blocked", "ready", "running")],
        ("cancelled", "nobody cancelled"),
        ("failed", "was given up after attempt 1"),
    ],
)
def test_job_must_end_for_a_reason(status, objection):
    assert objection in objections(guarantees.endings, [job(1, "retryable", status)])


@pytest.mark.parametrize("parent", ["failed", "succeeded"])
def test_only_a_failure_keeps_a_job_blocked(parent):
    jobs = [job(status=parent), job(2, "dependant", "blocked", params={"after": [1]})]
    assert bool(objections(guarantees.endings, jobs)) == (parent == "succeeded")


@pytest.mark.parametrize("count", [0, 1, 2])
def test_timed_out_job_has_one_follow_up(count):
    jobs = [job(pk + 2, "plain:timeout", original=1) for pk in range(count)]
    jobs.append(job(status="timed-out", history=[attempt()]))
    assert bool(objections(guarantees.endings, jobs, [run(0)])) == (count != 1)


@pytest.mark.parametrize(("third_claim", "is_wrong"), [(49, True), (50, False)])
def test_crash_leaves_one_job_in_doubt_per_slot(third_claim, is_wrong):
    spans = enumerate([(0, 50), (0, 50), (third_claim, 90)])
    jobs = [job(pk, "tick", "timed-out", history=[attempt(start=a, end=b)]) for pk, (a, b) in spans]
    assert ("in doubt at once" in objections(guarantees.endings, jobs)) == is_wrong


@pytest.mark.parametrize(
    ("number", "error", "is_wrong"), [(1, LOST, False), (2, LOST, True), (1, KILLED, True)]
)
def test_only_a_lost_host_costs_unstarted_attempts_and_only_first_ones(number, error, is_wrong):
    jobs = [job(pk, "quick", history=[attempt(number, error=error)]) for pk in range(3)]
    assert ("spent unstarted" in objections(guarantees.endings, jobs)) == is_wrong


def test_row_holds_nothing_of_an_attempt_that_lost_its_claim():
    def found(**fields):
        runs = [run(10, 90), run(60, attempt=2), run(70, attempt=3, event=Event.RAISED)]
        return objections(guarantees.fencing, [job(**fields)], runs)

    assert not found(attempt=2, result=60, history=[attempt()])
    assert "of another attempt" in found(attempt=2, result=10, history=[attempt()])
    assert "unsuccessful attempts [1]" in found(result=10, history=[attempt()])
    assert "attempts [1, 1]" in found(status="timed-out", history=[attempt(), attempt()])
    stranger = attempt(status="failed", error="signed by run 70")
    assert "a stranger's error" in found(status="failed", history=[stranger])


@pytest.mark.parametrize(
    ("schedule", "ticks", "objection"),
    [
        ("often", [SECOND, 2 * SECOND], ""),
        ("often", [SECOND, SECOND], "made 2 jobs"),
        ("often", [SECOND + 1], "off the grid"),
        ("complete", [SECOND, 2 * SECOND], "skipped the tick"),
    ],
)
def test_ticks_are_single_and_on_the_grid(schedule, ticks, objection):
    jobs = [job(pk, "tick", schedule=schedule, tick=tick) for pk, tick in enumerate(ticks)]
    found = objections(guarantees.ticks, jobs)
    assert objection in found if objection else not found


@pytest.mark.parametrize("place", [None, {"schedule": "often"}, {"serial_key": "k"}])
def test_overlap_takes_a_frozen_host_and_a_signal(place):
    second = 2 if place else 1

    def found(start, **rest):
        jobs = [job(pk, **(place or {})) for pk in {1, second}]
        runs = [run(10, 100), run(start, job=second, attempt=2, pid=201)]
        return objections(overlaps.overlaps, jobs, runs, **rest)

    frozen, signalled = {"freezes": [Freeze({101}, 20, 95)]}, {"overruns": [(second, 59)]}
    assert not found(100)
    assert not found(60, **frozen, **signalled)
    assert "of the same" in found(99)
    assert "of the same" in found(60, **signalled)
    assert "of the same" in found(60, freezes=[Freeze({201}, 20, 95)], **signalled)
    assert "of the same" in found(60, freezes=[Freeze({101}, 0, 5)], **signalled)
    assert "no possible_overrun" in found(60, **frozen)
    assert "no possible_overrun" in found(60, **frozen, overruns=[(second, 5)])


@pytest.mark.parametrize(
    ("error", "end", "is_wrong"), [(KILLED, 50, False), (KILLED, 51, True), (LOST, 51, False)]
)
def test_stopped_run_ends_before_its_attempt(error, end, is_wrong):
    jobs = [job(history=[attempt(error=error)])]
    assert bool(objections(overlaps.overlaps, jobs, [run(0, end)])) == is_wrong


@pytest.mark.parametrize("status", ["succeeded", "timed-out"])
@pytest.mark.parametrize("written", [[], [60], [10], [10, 60]])
def test_atomic_writes_are_those_of_the_success_alone(status, written):
    right = [60] if status == "succeeded" else []
    jobs = [job(1, "atomic", status, result=60)]
    assert bool(objections(options.atomic_writes, jobs, notes={1: written})) == (written != right)


@pytest.mark.parametrize(("order", "is_wrong"), [([1, 1, 2], False), ([1, 2, 1], True)])
def test_retrying_job_keeps_its_turn(order, is_wrong):
    jobs = [job(pk, serial_key="k", params={"batch": pk}) for pk in (1, 2)]
    runs = [run(10 * place, job=pk) for place, pk in enumerate(order)]
    assert bool(objections(options.serial_order, jobs, runs)) == is_wrong


@pytest.mark.parametrize("early", [0, 1])
def test_limits_leave_no_slack(early):
    runs = [run(0, 50), run(0, 50), run(50 - early)]
    assert bool(objections(options.limits, [job(1, "limited")], runs)) == early
    runs = [*map(run, range(RATE)), run(SECOND - early)]
    assert bool(objections(options.limits, [job(1, "rated")], runs)) == early


@pytest.mark.parametrize(
    ("need", "status", "finished_at", "is_wrong"),
    [
        ("after", "succeeded", 10, False),
        ("after", "succeeded", 11, True),
        ("after", "failed", 10, True),
        ("after_finished", "failed", 10, False),
        ("after_finished", "running", None, True),
    ],
)
def test_dependant_waits(need, status, finished_at, is_wrong):
    jobs = [job(1, "dependant", params={need: [2]}), job(2, status=status, finished_at=finished_at)]
    assert bool(objections(options.dependencies, jobs, [run(10)])) == is_wrong


@pytest.mark.parametrize(
    ("code", "expected", "output", "is_wrong"),
    [
        (0, 0, "Serving. Worker process 7 was killed by signal 9 (SIGKILL)", False),
        (1, None, "Cannot reach the database.", False),
        (1, None, "Traceback: database", True),
        (1, None, "Serving", True),
        (1, 0, "Serving", True),
        (None, 0, "Serving", True),
        (0, 0, "Serving. The dispatcher has died", True),
        (0, 0, "Serving. Worker process 7 was killed by signal 11 (SIGSEGV)", True),
    ],
)
def test_processor_ends_only_as_it_was_told_to(code, expected, output, is_wrong):
    exits = [Exit(100, code, expected, output)]
    assert bool(objections(options.processors, [], exits=exits)) == is_wrong
