"""Jobs that wait for other jobs.

A dependency is in the state `check` when it is new. The check leaves it `met` or `waiting`, and
marks an unfinished parent `awaited`, so that a job which nobody waits for pays nothing at its end.

Once an awaited parent has ended, `release` sends its dependencies back to be checked, a batch at a
time, and then clears the mark. It releases only those which that end decides, and none of these
returns to `waiting`. So every batch is progress:

    parent               after       after_finished
    succeeded            met         met
    failed, timed-out    (stays)     met
    cancelled, deleted   dropped     met

A dropped dependency cancels its job, and is checked again if that job is retried.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from django.db.models import OuterRef, QuerySet, Subquery

from task_coordinator.db import compat, database
from task_coordinator.models import Dependency
from task_coordinator.store import querysets, transitions, wakeups
from task_coordinator.store.rows import Rows
from task_coordinator.store.waiting import backlogs, cancelling
from task_coordinator.values.statuses import FAILURES, UNFINISHED, Need, Status

#: Stands for the status of a parent that is gone.
_DELETED = "deleted"
_GIVEN = "SELECT value FROM unnest(:ids::bigint[]) AS given(value)"
#: Whether its parent's end decides a dependency.
_IS_DECIDED = "NOT (needs_success AND parent_id = ANY(:failed::bigint[]))"


def _extreme_state(column: str, direction: str, condition: str = "true") -> str:
    """The first or last state among a job's dependencies. They sort from check to waiting.

    Only one index gives that order, where an EXISTS could become a join over whole tables.
    """
    return f"""COALESCE((SELECT state FROM task_coordinator_dependency
        WHERE {column} = value AND {condition} ORDER BY state {direction} LIMIT 1), '')"""


_HOLD_PARENTS = """SELECT id, status FROM task_coordinator_job WHERE id = ANY(:ids::bigint[])
    ORDER BY id FOR KEY SHARE"""
_STATUSES = "SELECT id, status FROM task_coordinator_job WHERE id = ANY(:ids::bigint[])"
_LOCK_JOBS = f"""SELECT id, status, method FROM task_coordinator_job
    WHERE id = ANY(:ids::bigint[]) AND status || '' <> '{Status.SUCCEEDED}'
    FOR NO KEY UPDATE SKIP LOCKED"""
_LOCK_LINKS = """SELECT id, needs_success FROM task_coordinator_dependency
    WHERE id = ANY(:ids::bigint[]) AND state || '' = :state FOR NO KEY UPDATE SKIP LOCKED"""
_SET_STATE = """UPDATE task_coordinator_dependency SET state = :state
    WHERE id = ANY(:ids::bigint[]) RETURNING id"""
_MARK = """UPDATE task_coordinator_job SET awaited = true
    WHERE id = ANY(:ids::bigint[]) AND NOT awaited RETURNING id"""
_UNMARK = f"""UPDATE task_coordinator_job SET awaited = false WHERE id = ANY(ARRAY(
    {_GIVEN} WHERE {_extreme_state("parent_id", "DESC", _IS_DECIDED)} <> '{Need.WAITING}'))
    RETURNING id"""
_WITH_NEEDS = f"""{_GIVEN} WHERE {_extreme_state("job_id", "DESC")} = '{Need.WAITING}'
    OR {_extreme_state("job_id", "ASC")} = '{Need.CHECK}'"""
_IS_UNFINISHED = "(SELECT finished_at IS NULL FROM task_coordinator_job job WHERE job.id = job_id)"
_NEEDED = f"{_GIVEN} WHERE {_extreme_state('parent_id', 'DESC', _IS_UNFINISHED)} <> ''"


class Link(NamedTuple):
    id: int
    method: str
    job_id: int
    parent_id: int


class _Locked(NamedTuple):
    status: str
    method: str


# Its rows are locked only once their jobs are, since locking a row writes to it.
TO_CHECK = backlogs.Backlog(
    "task_coordinator_dependency",
    Link,
    condition=f"state = '{Need.CHECK}'",
    plain_order="id",
    lead="state",
    lead_values=backlogs.one_of(Need.CHECK),
    order="job_id",
    locks=False,
    can_be_held_up=True,
)
_TO_RELEASE = backlogs.Backlog(
    "task_coordinator_dependency",
    Link,
    condition=f"state = '{Need.WAITING}' AND {_IS_DECIDED}",
    plain_order="parent_id",
    scope="parent_id = ANY(:ids::bigint[])",
    lead="parent_id",
    lead_values=_GIVEN,
    order="job_id",
)


def hold_parents(using: str, parents: Mapping[int, bool]) -> tuple[dict[int, str], list[int]]:
    """Keeps parents from deletion until the commit. Returns their needs, and the missing ids."""
    needs: dict[int, str] = {
        pk: Need.MET.value if _state(status, parents[pk]) == Need.MET else Need.CHECK.value
        for pk, status in _run(using, _HOLD_PARENTS, parents)
    }
    return needs, [pk for pk in parents if pk not in needs]


def add(
    using: str,
    ids: Sequence[int],
    jobs: Rows,
    parents: Mapping[int, bool],
    needs: Mapping[int, str],
) -> None:
    """For new jobs of one method and one priority."""
    if ids and parents:
        Rows(
            len(ids) * len(needs),
            job_id=[pk for pk in ids for _ in needs],
            method=jobs.columns["method"],
            priority=jobs.columns["priority"],
            parent_id=[*needs] * len(ids),
            needs_success=[parents[pk] for pk in needs] * len(ids),
            state=[*needs.values()] * len(ids),
        ).insert(using, Dependency)


def release(using: str, parents: Mapping[int, str]) -> int:
    """Takes ended, locked parents, with their statuses. Counts the rows that it changed."""
    if not parents:
        return 0
    failed = [pk for pk, status in parents.items() if status in FAILURES]

    def send_to_check(links: list[Link]) -> int:
        return len(_run(using, _SET_STATE, [link.id for link in links], state=Need.CHECK))

    reader = backlogs.Reader(using, _TO_RELEASE, ids=[*parents], failed=failed)
    return reader.settle_batch(send_to_check) + len(_run(using, _UNMARK, parents, failed=failed))


def check(using: str, links: list[Link]) -> int:
    """Settles those that no other transaction holds up, and counts them."""
    parents, statuses = _lock(using, {link.parent_id for link in links})
    links = [link for link in links if link.parent_id in statuses]
    # Lock the job of each ended parent. Promoters take turns, so the last sees every need met.
    deciding = {link.id for link in links if statuses[link.parent_id] not in UNFINISHED}
    jobs, reachable = _lock(using, {link.job_id for link in links if link.id in deciding})
    links = [link for link in links if link.id not in deciding or link.job_id in reachable]
    needs_success = dict(_run(using, _LOCK_LINKS, [link.id for link in links], state=Need.CHECK))
    links = [link for link in links if link.id in needs_success]

    by_state, to_cancel = defaultdict(list), defaultdict(list)
    for link in links:
        state = _state(statuses[link.parent_id], needs_success[link.id])
        by_state[state].append(link.id)
        if state == Need.DROPPED:
            to_cancel[link.parent_id].append(link.job_id)
    for state, ids in by_state.items():
        _run(using, _SET_STATE, ids, state=state)
    _run(using, _MARK, {link.parent_id for link in links if link.id not in deciding})
    for parent, ids in to_cancel.items():
        reason = f"Cancelled: job {parent}, which it waited for, was {statuses[parent]}."
        cancelling.cancel(using, ids, reason)
    decided = {link.job_id for link in links if link.id in deciding} & jobs.keys()
    unblocked = transitions.UNBLOCK.apply(using, decided - with_needs(using, decided))
    transitions.PROMOTE.apply(using, [job.id for job in unblocked])
    # Wake the workers afterwards, as a claim passes over a ready job while it is locked here.
    wakeups.send(using, *{job.method for job in parents.values() if job.status == Status.READY})
    return len(links)


def check_again(using: str, ids: Sequence[int]) -> int:
    """For waiting dependencies. It passes over those that are locked, and counts the rest."""
    locked = [pk for pk, _ in _run(using, _LOCK_LINKS, ids, state=Need.WAITING)]
    wakeups.send(using, wakeups.PROMOTE)
    return len(_run(using, _SET_STATE, locked, state=Need.CHECK))


def with_needs(using: str, ids: Collection[int]) -> set[int]:
    """Those of the jobs that have an unmet dependency."""
    return {pk for (pk,) in _run(using, _WITH_NEEDS, ids)}


def needed(using: str, ids: Collection[int]) -> set[int]:
    """Those of the jobs that an unfinished job depends on."""
    return {pk for (pk,) in _run(using, _NEEDED, ids)}


def reopen(using: str, ids: Sequence[int]) -> None:
    """For retried jobs: what they wait for, and what still waits for them, is checked again."""
    _unmet(using).filter(job_id__in=ids).update(state=Need.CHECK)
    dependant = querysets.jobs(using).filter(id=OuterRef("job_id"), turn=None).values("status")
    links = _all(using).filter(parent_id__in=ids).alias(status=Subquery(dependant))
    links.filter(status=Status.BLOCKED).update(state=Need.CHECK)


def forget(using: str, ids: Sequence[int]) -> None:
    """For jobs that are being deleted: their dependants are checked against their absence."""
    compat.erase(_all(using).filter(job_id__in=ids))
    unmet = _unmet(using).filter(parent_id__in=ids)
    if unmet.update(state=Need.CHECK):
        succeeded = querysets.jobs_by_id(using, ids, [Status.SUCCEEDED])
        unmet.filter(parent_id__in=[*succeeded.values_list("id", flat=True)]).update(
            needs_success=False
        )
        wakeups.send(using, wakeups.PROMOTE)


def _lock(using: str, ids: set[int]) -> tuple[dict[int, _Locked], dict[int, str]]:
    """The jobs that it locked, and the status of each that can be relied on until the commit.

    A success or a deletion is final, so it needs no lock.
    """
    locked = {pk: _Locked(*row) for pk, *row in _run(using, _LOCK_JOBS, ids)}
    statuses = {pk: job.status for pk, job in locked.items()}
    others = dict(_run(using, _STATUSES, ids - locked.keys()))
    for pk in ids - locked.keys():
        if (status := others.get(pk, _DELETED)) in (Status.SUCCEEDED, _DELETED):
            statuses[pk] = status
    return locked, statuses


def _state(parent_status: str, needs_success: bool) -> Need:
    if parent_status == Status.SUCCEEDED or not (needs_success or parent_status in UNFINISHED):
        return Need.MET
    return Need.DROPPED if parent_status in (Status.CANCELLED, _DELETED) else Need.WAITING


def _all(using: str) -> QuerySet[Dependency]:
    return Dependency.objects.using(using)


def _unmet(using: str) -> QuerySet[Dependency]:
    # No index serves an inequality, so the planner cannot scan the wrong one for its second column.
    return _all(using).exclude(state=Need.MET)


def _run(using: str, statement: str, ids: Collection[int], **params: Any) -> list[Any]:
    return database(using).run(statement, ids=[*ids], **params) if ids else []
