"""The measurements that all systems share. Each runs in a trial's own process."""

import base64
import contextlib
import random
import statistics
import time

from .project import ledger
from .workers import Workers, profiled


def make_params(jobs, payload=0):
    """Params for `jobs` jobs, each padded with `payload` bytes of text that does not compress."""
    if not payload:
        return [{"n": n} for n in range(jobs)]
    text = base64.b64encode(random.Random(0).randbytes(payload)).decode()[:payload]
    return [{"n": n, "text": text} for n in range(jobs)]


def p95(values):
    return statistics.quantiles(values, n=20, method="inclusive")[-1]


def wait_all_called(workers, jobs, timeout=30):
    """Watch the ledger, which costs the database nothing."""
    book = ledger.current()
    position = 0

    def all_called():
        nonlocal position
        position = book.first_uncalled(position, jobs)
        return position == jobs

    try:
        workers.wait(all_called, "every job to start", timeout)
    except AssertionError as error:
        raise AssertionError(f"{book.called(jobs):,} of {jobs:,} jobs started. {error}") from None


def check_outcomes(system, jobs, earlier=0):
    ledger.current().check_ran_once(jobs)
    if (ended := system.ended_as_expected()) not in (None, earlier + jobs):
        raise AssertionError(f"{ended:,} of {earlier + jobs:,} jobs ended as they should")


def time_drain(system, jobs, timeout=30, earlier=0):
    """Seconds from the first handler call until the database shows every stored job finished."""
    book = ledger.current()
    with Workers(system.commands()) as workers:
        workers.wait(lambda: book.called(jobs), "the first job to start", interval=0.05)
        with profiled():
            wait_all_called(workers, jobs, timeout)
            end = system.wait_finished()
    check_outcomes(system, jobs, earlier)
    return end - min(book.starts[:jobs])


def drain(system, jobs, payload=0, timeout=30):
    """Jobs a second, through a backlog."""
    system.add_many(make_params(jobs, payload))
    system.analyze()
    return jobs / time_drain(system, jobs, timeout)


def adding_rate(system, add, many, batch):
    # The first call connects and imports.
    add(many[:1])
    batches = [many[start : start + batch] for start in range(1, len(many), batch)]
    with profiled():
        start = time.perf_counter()
        for params in batches:
            add(params)
        seconds = time.perf_counter() - start
    if (stored := system.stored()) != len(many):
        raise AssertionError(f"{stored:,} of {len(many):,} jobs were stored")
    return (len(many) - 1) / seconds


def add_each(system, jobs, payload=0):
    """Jobs a second, added by one call and one commit each."""
    return adding_rate(system, system.add_each, make_params(jobs + 1, payload), jobs)


def add_many(system, jobs, batch=None):
    """Jobs a second, added `batch` to a call, or else all in one."""
    return adding_rate(system, system.add_many, make_params(jobs + 1), batch or jobs)


@contextlib.contextmanager
def idle(system):
    """Workers that have started, run a few jobs and gone quiet."""
    book = ledger.current()
    with Workers(system.commands()) as workers:
        system.add_each(make_params(10))
        wait_all_called(workers, 10)
        system.wait_finished()
        workers.wait_quiet()
        book.clear()
        yield workers


def pickup(system, jobs):
    """Median milliseconds from the call that adds a job until its handler starts."""
    book, pauses, asked = ledger.current(), random.Random(0), []
    with idle(system) as workers, profiled():
        for params in make_params(jobs):
            time.sleep(pauses.uniform(0.02, 0.06))
            asked.append(time.time())
            system.add(params)
        wait_all_called(workers, jobs)
    book.check_ran_once(jobs)
    return 1000 * statistics.median(book.starts[n] - asked[n] for n in range(jobs))


def lateness(system, jobs):
    """The p95 of the milliseconds by which jobs, due 25 ms apart on average, start late."""
    book, delays, due = ledger.current(), random.Random(0), []
    with idle(system) as workers, profiled():
        for params in make_params(jobs):
            delay = 0.3 + delays.uniform(0, 0.025 * jobs)
            due.append(time.time() + delay)
            system.add(params, delay)
        time.sleep(max(due) - time.time())
        wait_all_called(workers, jobs)
    book.check_ran_once(jobs)
    late = [book.starts[n] - due[n] for n in range(jobs)]
    if min(late) < 0:
        raise AssertionError(f"A job started {-1000 * min(late):.1f} ms early")
    return 1000 * p95(late)
