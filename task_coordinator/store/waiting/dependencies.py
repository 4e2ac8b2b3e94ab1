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
from functools import cache
from typing import Any, NamedTuple

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import OuterRef, QuerySet, Subquery

from task_coordinator.db import sql
from task_coordinator.store import tables, transitions, wakeups
from task_coordinator.store.jobs.rows import Rows
from task_coordinator.store.waiting import backlogs, due
from task_coordinator.values.statuses import FAILURES, UNFINISHED

_LINKS = "task_coordinator_dependency"


class Link(NamedTuple):
    id: int
    method: str
    job_id: int
    parent_id: int


class _Locked(NamedTuple):
    status: str
    turn: str | None
    method: str


# Its rows are locked only once their jobs are, since locking a row writes to it.
TO_CHECK = backlogs.Backlog(
    _LINKS,
    Link,
    condition="state = 'check'",
    plain_order="id",
    lead="state",
    lead_values=backlogs.one_of("check"),
    order="job_id",
    locks=False,
    can_be_held_up=True,
)


def hold_parents(using: str, parents: Mapping[int, bool]) -> tuple[dict[int, str], list[int]]:
    """Keeps parents from deletion until the commit. Returns their needs, and the missing ids."""
    if not parents:
        return {}, []
    connection = connections[using]
    dialect = sql.dialect(connection)
    ids = dialect.among("ids")
    rows = sql.run(
        connection,
        f"SELECT id, status FROM {tables.JOB} WHERE id {ids} ORDER BY id {dialect.key_share}",
        {"ids": sql.array(connection, [*parents])},
    )
    needs = {pk: "met" if _state(status, parents[pk]) == "met" else "check" for pk, status in rows}
    return needs, [pk for pk in parents if pk not in needs]


def add(
    using: str,
    ids: Sequence[int],
    method: str,
    priority: int,
    parents: Mapping[int, bool],
    needs: Mapping[int, str],
) -> None:
    if not ids or not parents:
        return
    Rows(
        len(ids) * len(needs),
        job_id=[pk for pk in ids for _ in needs],
        method=method,
        priority=priority,
        parent_id=[*needs] * len(ids),
        needs_success=[parents[pk] for pk in needs] * len(ids),
        state=[*needs.values()] * len(ids),
    ).insert(using, tables.Dependency)


def release(connection: BaseDatabaseWrapper, parents: Mapping[int, str]) -> int:
    """Takes ended, locked parents, with their statuses. Counts the rows that it changed."""
    if not parents:
        return 0
    failed = [pk for pk, status in parents.items() if status in FAILURES]
    params = {"ids": sql.array(connection, [*parents]), "failed": sql.array(connection, failed)}

    def send_to_check(links: list[Link]) -> int:
        return len(_run(connection, "set_state", [link.id for link in links], state="check"))

    reader = backlogs.Reader(_to_release(sql.dialect(connection)))
    released = reader.settle_batch(connection, send_to_check, **params)
    return released + len(_run(connection, "unmark", parents, failed=params["failed"]))


def check(using: str, links: list[Link]) -> int:
    """Settles those that no other transaction holds up, and counts them."""
    connection = connections[using]
    parents, statuses = _lock(connection, {link.parent_id for link in links})
    links = [link for link in links if link.parent_id in statuses]
    # Lock the job of each ended parent. Promoters take turns, so the last sees every need met.
    deciding = {link.id for link in links if statuses[link.parent_id] not in UNFINISHED}
    jobs, reachable = _lock(connection, {link.job_id for link in links if link.id in deciding})
    links = [link for link in links if link.id not in deciding or link.job_id in reachable]
    needs_success = dict(_run(connection, "lock_links", [link.id for link in links]))
    links = [link for link in links if link.id in needs_success]

    by_state, doomed = defaultdict(list), {}
    for link in links:
        status = statuses[link.parent_id]
        state = _state(status, needs_success[link.id])
        by_state[state].append(link.id)
        if state == "dropped":
            doomed[link.job_id] = (
                f"Cancelled: job {link.parent_id}, which it waited for, was {status}."
            )
    for state, ids in by_state.items():
        _run(connection, "set_state", ids, state=state)
    _run(connection, "mark", {link.parent_id for link in links if link.id not in deciding})
    blocked = {pk for pk, job in jobs.items() if job.status == "blocked" and not job.turn}
    _decide(using, blocked & {link.job_id for link in links if link.id in deciding}, doomed)
    # Wake the workers afterwards, as a claim passes over a ready job while it is locked here.
    locked = (*parents.values(), *jobs.values())
    wakeups.send(connection, *{job.method for job in locked if job.status == "ready"})
    return len(links)


def with_needs(using: str, ids: Collection[int]) -> set[int]:
    """Those of the jobs that have an unmet dependency."""
    return {pk for (pk,) in _run(connections[using], "with_needs", ids)}


def needed(using: str, ids: Collection[int]) -> set[int]:
    """Those of the jobs that an unfinished job depends on."""
    return {pk for (pk,) in _run(connections[using], "needed", ids)}


def reopen(using: str, ids: Sequence[int]) -> None:
    """For retried jobs: what they wait for, and what still waits for them, is checked again."""
    _unmet(using).filter(job_id__in=ids).update(state="check")
    dependant = tables.jobs(using).filter(id=OuterRef("job_id"), turn=None).values("status")
    links = _all(using).filter(parent_id__in=ids).alias(status=Subquery(dependant))
    links.filter(status="blocked").update(state="check")


def forget(using: str, ids: Sequence[int]) -> None:
    """For jobs that are being deleted: their dependants are checked against their absence."""
    due.erase(_all(using).filter(job_id__in=ids))
    unmet = _unmet(using).filter(parent_id__in=ids)
    if unmet.update(state="check"):
        succeeded = due.having(using, ids, ["succeeded"]).values_list("id", flat=True)
        unmet.filter(parent_id__in=list(succeeded)).update(needs_success=False)
        wakeups.send(connections[using], wakeups.PROMOTE)


def _lock(
    connection: BaseDatabaseWrapper, ids: set[int]
) -> tuple[dict[int, _Locked], dict[int, str]]:
    """The jobs that it locked, and the status of each that can be relied on until the commit.

    A success or a deletion is final, so it needs no lock.
    """
    locked = {pk: _Locked(*row) for pk, *row in _run(connection, "lock_jobs", ids)}
    statuses = {pk: job.status for pk, job in locked.items()}
    others = dict(_run(connection, "statuses", ids - locked.keys()))
    for pk in ids - locked.keys():
        if (status := others.get(pk, "deleted")) in ("succeeded", "deleted"):
            statuses[pk] = status
    return locked, statuses


def _decide(using: str, jobs: set[int], doomed: Mapping[int, str]) -> None:
    by_reason = defaultdict(list)
    for job in jobs & doomed.keys():
        by_reason[doomed[job]].append(job)
    for reason, ids in by_reason.items():
        due.cancel(using, ids, reason)
    if unblocked := [*(jobs - doomed.keys() - with_needs(using, jobs))]:
        tables.jobs(using).filter(id__in=unblocked).update(**transitions.unblock())
        due.promote(using, unblocked)
        # Those that are not due yet may now be the next that are.
        wakeups.send(connections[using], wakeups.PROMOTE)


def _state(parent_status: str, needs_success: bool) -> str:
    if parent_status == "succeeded" or not (needs_success or parent_status in UNFINISHED):
        return "met"
    return "dropped" if parent_status in ("cancelled", "deleted") else "waiting"


def _all(using: str) -> QuerySet[tables.Dependency]:
    return tables.Dependency.objects.using(using)


def _unmet(using: str) -> QuerySet[tables.Dependency]:
    # No index serves an inequality, so the planner cannot scan the wrong one for its second column.
    return _all(using).exclude(state="met")


def _run(
    connection: BaseDatabaseWrapper, name: str, ids: Collection[int], **params: Any
) -> list[Any]:
    if not ids:
        return []
    statement = _statements(sql.dialect(connection))[name]
    return sql.run(connection, statement, {"ids": sql.array(connection, [*ids]), **params})


def _is_decided(dialect: sql.Dialect) -> str:
    """Whether its parent's end decides a dependency."""
    return f"NOT (needs_success AND parent_id {dialect.among('failed')})"


@cache
def _to_release(dialect: sql.Dialect) -> backlogs.Backlog[Link]:
    return backlogs.Backlog(
        _LINKS,
        Link,
        condition=f"state = 'waiting' AND {_is_decided(dialect)}",
        plain_order="parent_id",
        scope=f"parent_id {dialect.among('ids')}",
        lead="parent_id",
        lead_values=f"SELECT value FROM {dialect.each('ids', 'bigint')}",
        order="job_id",
    )


@cache
def _statements(dialect: sql.Dialect) -> dict[str, str]:
    """Each asks job by job. The planner would turn an EXISTS into a join over whole tables."""
    job, ids, lock = tables.JOB, f"id {dialect.among('ids')}", dialect.skip_locked
    given = f"SELECT value FROM {dialect.each('ids', 'bigint')}"

    def state(column: str, direction: str, condition: str = "true") -> str:
        """The states sort from check to waiting. Only one index can give them in that order."""
        return f"""COALESCE((SELECT state FROM {_LINKS} WHERE {column} = value AND {condition}
            ORDER BY state {direction} LIMIT 1), '')"""

    released = f"{given} WHERE {state('parent_id', 'DESC', _is_decided(dialect))} <> 'waiting'"
    is_unfinished = f"(SELECT finished_at IS NULL FROM {job} AS job WHERE job.id = job_id)"
    return {
        "lock_jobs": f"""SELECT id, status, turn, method FROM {job}
            WHERE {ids} AND status || '' <> 'succeeded' {lock}""",
        "statuses": f"SELECT id, status FROM {job} WHERE {ids}",
        "lock_links": f"""SELECT id, needs_success FROM {_LINKS}
            WHERE {ids} AND state || '' = 'check' {lock}""",
        "set_state": f"UPDATE {_LINKS} SET state = %(state)s WHERE {ids} RETURNING id",
        "mark": f"UPDATE {job} SET awaited = true WHERE {ids} AND NOT awaited RETURNING id",
        "unmark": f"""UPDATE {job} SET awaited = false
            WHERE id {dialect.one_of(released)} RETURNING id""",
        "with_needs": f"""{given}
            WHERE {state("job_id", "DESC")} = 'waiting' OR {state("job_id", "ASC")} = 'check' """,
        "needed": f"{given} WHERE {state('parent_id', 'DESC', is_unfinished)} <> ''",
    }
