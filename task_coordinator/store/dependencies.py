"""Jobs that wait for other jobs.

A dependency is checked when it is new, and again after its parent has ended. The check marks an
unfinished parent `awaited`, so a job that nobody waits for pays nothing when it ends.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import OuterRef, QuerySet, Subquery

from task_coordinator.statuses import FINAL, UNFINISHED, UNSUCCESSFUL
from task_coordinator.store import batching, sql, tables, transitions, waiting, wakeups
from task_coordinator.store.rows import Rows

_READ = ("id", "status", "turn", "method")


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
    needs = {pk: "met" if _is_met(status, parents[pk]) else "check" for pk, status in rows}
    return needs, [pk for pk in parents if pk not in needs]


def add(
    using: str, ids: Sequence[int], parents: Mapping[int, bool], needs: Mapping[int, str]
) -> None:
    if not ids or not parents:
        return
    Rows(
        len(ids) * len(needs),
        job_id=[pk for pk in ids for _ in needs],
        parent_id=[*needs] * len(ids),
        needs_success=[parents[pk] for pk in needs] * len(ids),
        state=[*needs.values()] * len(ids),
    ).insert(using, tables.Dependency)


def release(connection: BaseDatabaseWrapper, parents: Sequence[int]) -> int:
    """Sends a batch of what waits for ended, locked parents to be checked. Counts its changes."""
    return len(_ids(connection, "release", parents)) + len(_ids(connection, "unmark", parents))


def check(using: str) -> int:
    """Checks a batch of dependencies, and counts those that it settled."""
    to_check = _all(using).filter(state="check").order_by("id").select_for_update(skip_locked=True)
    rest = links = to_check.values_list("id", "job_id", "parent_id", "needs_success")
    while True:
        with sql.writing(using):
            batch = list(rest[: batching.ROWS])
            settled, busy = _settle(using, batch) if batch else (0, set())
        if settled or len(batch) < batching.ROWS:
            return settled
        # What a caller's open transaction holds up must not hold up the rest.
        rest = (
            links.filter(id__gt=batch[-1][0]).exclude(parent_id__in=busy).exclude(job_id__in=busy)
        )


def with_needs(using: str, ids: Collection[int]) -> set[int]:
    """Those of the jobs that have an unmet dependency."""
    return _ids(connections[using], "with_needs", ids)


def needed(using: str, ids: Collection[int]) -> set[int]:
    """Those of the jobs that an unfinished job depends on."""
    return _ids(connections[using], "needed", ids)


def reopen(using: str, ids: Sequence[int]) -> None:
    """For retried jobs: what they wait for, and what still waits for them, is checked again."""
    _unmet(using).filter(job_id__in=ids).update(state="check")
    dependant = tables.jobs(using).filter(id=OuterRef("job_id"), turn=None).values("status")
    links = _all(using).filter(parent_id__in=ids).alias(status=Subquery(dependant))
    links.filter(status="blocked").update(state="check")


def forget(using: str, ids: Sequence[int]) -> None:
    """For jobs that are being deleted: their dependants are checked against their absence."""
    waiting.erase(_all(using).filter(job_id__in=ids))
    unmet = _unmet(using).filter(parent_id__in=ids)
    if unmet.update(state="check"):
        succeeded = waiting.having(using, ids, ["succeeded"]).values_list("id", flat=True)
        unmet.filter(parent_id__in=list(succeeded)).update(needs_success=False)
        wakeups.send(connections[using], wakeups.PROMOTE)


def _settle(using: str, batch: list[tuple[int, int, int, bool]]) -> tuple[int, set[int]]:
    """Returns how many dependencies it settled, and the jobs that someone else has locked."""
    involved = {pk for row in batch for pk in row[1:3]}
    # A success is final, so it can be relied on without a lock.
    changeable = waiting.unlocked(waiting.having(using, involved, (*UNFINISHED, *UNSUCCESSFUL)))
    locked = {row.id: row for row in changeable.values_list(*_READ, named=True)}
    statuses = dict(tables.jobs(using).filter(id__in=involved).values_list("id", "status"))
    busy = {pk for pk in statuses.keys() - locked.keys() if statuses[pk] != "succeeded"}

    states, awaited, doomed, deciding = {}, set(), {}, {}
    for pk, job, parent, needs_success in batch:
        status = statuses.get(parent, "deleted")
        is_doomed = needs_success and status in ("cancelled", "deleted")
        if parent in busy or (is_doomed and job in busy):
            continue
        states[pk] = "met" if _is_met(status, needs_success) else "waiting"
        if status in UNFINISHED:
            awaited.add(parent)
        else:
            deciding[job] = pk
        if is_doomed:
            doomed[job] = f"Cancelled: job {parent}, which it waited for, was {status}."
    # A job's lock makes promoters take turns, so the last of them sees every need met. Without
    # the lock, one dependency is left to bring the job back.
    for job in deciding.keys() & busy:
        del states[deciding[job]]

    for state in set(states.values()):
        _all(using).filter(id__in=[pk for pk in states if states[pk] == state]).update(state=state)
    tables.jobs(using).filter(id__in=awaited, awaited=False).update(awaited=True)
    blocked = {pk for pk, row in locked.items() if row.status == "blocked" and not row.turn}
    _decide(using, blocked & deciding.keys(), doomed)
    # A claim passes over a ready job while it is locked here.
    passed_over = {row.method for row in locked.values() if row.status == "ready"}
    wakeups.send(connections[using], *passed_over)
    return len(states), busy


def _decide(using: str, jobs: set[int], doomed: Mapping[int, str]) -> None:
    by_reason = defaultdict(list)
    for job in jobs & doomed.keys():
        by_reason[doomed[job]].append(job)
    for reason, ids in by_reason.items():
        waiting.cancel(using, ids, reason)
    if unblocked := [*(jobs - with_needs(using, jobs))]:
        tables.jobs(using).filter(id__in=unblocked).update(**transitions.unblock())
        waiting.promote(using, unblocked)
        # Those that are not due yet may now be the next that are.
        wakeups.send(connections[using], wakeups.PROMOTE)


def _is_met(status: str, needs_success: bool) -> bool:
    return status == "succeeded" or (not needs_success and status in (*FINAL, "deleted"))


def _all(using: str) -> QuerySet[tables.Dependency]:
    return tables.Dependency.objects.using(using)


def _unmet(using: str) -> QuerySet[tables.Dependency]:
    # No index serves an inequality, so the planner cannot scan the wrong one for its second column.
    return _all(using).exclude(state="met")


def _ids(connection: BaseDatabaseWrapper, name: str, ids: Collection[int]) -> set[int]:
    if not ids:
        return set()
    statement = _statements(sql.dialect(connection))[name]
    return {pk for (pk,) in sql.run(connection, statement, {"ids": sql.array(connection, [*ids])})}


@cache
def _statements(dialect: sql.Dialect) -> dict[str, str]:
    """Each asks job by job. The planner would turn an EXISTS into a join over whole tables."""
    links, given = (
        "task_coordinator_dependency",
        f"SELECT value FROM {dialect.each('ids', 'bigint')}",
    )

    def state(column: str, direction: str, condition: str = "true") -> str:
        """The states sort as check, met, waiting. Only one index can give them in that order."""
        return f"""COALESCE((SELECT state FROM {links} WHERE {column} = value AND {condition}
            ORDER BY state {direction} LIMIT 1), '')"""

    waits = f"""SELECT id FROM {links} WHERE parent_id {dialect.among("ids")} AND state = 'waiting'
        ORDER BY parent_id LIMIT %(batch)s {dialect.skip_locked}"""
    released = f"{given} WHERE {state('parent_id', 'DESC')} <> 'waiting'"
    is_unfinished = f"(SELECT finished_at IS NULL FROM {tables.JOB} AS job WHERE job.id = job_id)"
    return {
        "release": f"""UPDATE {links} SET state = 'check'
            WHERE id {dialect.one_of(waits)} RETURNING id""",
        "unmark": f"""UPDATE {tables.JOB} SET awaited = false
            WHERE id {dialect.one_of(released)} RETURNING id""",
        "with_needs": f"""{given}
            WHERE {state("job_id", "DESC")} = 'waiting' OR {state("job_id", "ASC")} = 'check' """,
        "needed": f"{given} WHERE {state('parent_id', 'DESC', is_unfinished)} <> ''",
    }
