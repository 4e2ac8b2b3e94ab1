"""Waiting on a condition, with a deadline."""

import inspect
import time


def wait_until(condition, timeout=30, message=None, *, interval=0.02):
    """Call `condition` until it returns something true, and return that."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout} s in vain for {message or _source(condition)}")
        time.sleep(interval)
    return value


def wait_for_status(job, *statuses, timeout=30):
    """Refresh `job` until it has one of `statuses`, and return it."""
    __tracebackhide__ = True

    def has_status():
        job.refresh_from_db()
        return job.status in statuses

    try:
        wait_until(has_status, timeout)
    except AssertionError:
        wanted = " or ".join(statuses)
        raise AssertionError(
            f"After {timeout} s job {job.pk} is {job.status}, not {wanted}. Error: {job.error!r}"
        ) from None
    return job


def holds_for(condition, seconds, message=None, *, interval=0.02):
    """Fail as soon as `condition` turns false: for promises that something does not happen."""
    __tracebackhide__ = True
    start = time.monotonic()
    while condition():
        if time.monotonic() - start > seconds:
            return
        time.sleep(interval)
    elapsed = time.monotonic() - start
    raise AssertionError(f"No longer true after {elapsed:.2f} s: {message or _source(condition)}")


def _source(condition):
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)
