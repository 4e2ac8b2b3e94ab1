"""Adds a caller's jobs, which are all of one method and one priority."""

from __future__ import annotations

from task_coordinator.config.conf import conf
from task_coordinator.db import database
from task_coordinator.exceptions import InvalidValue
from task_coordinator.models import Job
from task_coordinator.store import instances, wakeups
from task_coordinator.store.jobs import keys
from task_coordinator.store.jobs.new_jobs import NewJobs
from task_coordinator.store.waiting import dependencies
from task_coordinator.values.statuses import Need, Status


def add(using: str, new: NewJobs) -> list[Job]:
    """The job that stands for each: a new one, or the one that already has its key."""
    if not new.params:
        return []
    if _fits_one_statement(new) and (job := _add_one(using, new)):
        return [job]
    db = database(using)
    with db.transaction():
        needs, missing = dependencies.hold_parents(using, new.parents)
        rows = new.rows(db.now(), has_needs=any(need != Need.MET for need in needs.values()))
        if not missing:
            if new.idempotency_key:
                jobs, added = keys.add_idempotent(using, rows)
            elif new.dedupe_key:
                jobs, added = keys.add_deduplicated(using, rows)
            else:
                added = rows.columns["id"] = rows.insert(using, Job)
                jobs = rows.as_jobs(using)
            dependencies.add(using, added, rows, new.parents, needs)
            method = jobs[0].method
            wakeups.send(using, *{_topic(status, method) for status in set(rows.each("status"))})
            return jobs
    # A call that is repeated gets its first answer, though the parents have since been pruned.
    if twins := keys.existing(using, rows):
        return twins
    # Raised outside the block, so that the caller's transaction stays usable.
    raise InvalidValue(
        f"There is no job {missing[0]} to wait for in the database {using!r}."
        " It may have been pruned or deleted."
    )


def _fits_one_statement(new: NewJobs) -> bool:
    if len(new.params) > 1 or new.parents or new.dedupe_key:
        return False
    return not new.idempotency_key or keys.is_held_by_index(str(new.method))


def _add_one(using: str, new: NewJobs) -> Job | None:
    """The commonest call, in one round trip."""
    if (columns := new.insert_only_job(using)) is None:
        return None
    # Send no wake-up for a job that is due after the promoter's next poll.
    is_distant = columns["run_at"] - columns["created_at"] >= 2 * conf().poll_interval
    if not is_distant:
        wakeups.send(using, _topic(columns["status"], columns["method"]))
    job = instances.builder(using, {}, ())(())
    instances.update(job, columns)
    return job


def _topic(status: str, method: str) -> str:
    return method if status == Status.READY else wakeups.PROMOTE
