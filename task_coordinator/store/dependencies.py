"""Jobs that wait for other jobs.

A dependency is checked when it is new, and again after its parent has ended. The check marks an
unfinished parent `awaited`, so a job that nobody waits for pays nothing when it ends.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from django.db import connections
from django.db.models import Exists, OuterRef, QuerySet

from task_coordinator.statuses import FINAL, UNFINISHED
from task_coordinator.store import sql, tables, transitions, waiting, wakeups
from task_coordinator.store.rows import Rows

UNMET = ("check", "waiting")


def hold_parents(using: str, parents: Mapping[int, bool]) -> tuple[dict[int, str], list[int]]:
    """Keeps parents from deletion until the commit. Returns their needs, and the missing ids."""
    if not parents:
        return {}, []
    connection = connections[using]
    dialect = sql.dialect(connection)
    ids = dialect.one_of(f"SELECT value FROM {dialect.each('ids', 'bigint')}")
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


def review(using: str) -> int:
    """Takes a batch of ended parents and of dependencies to check, and counts what it settled."""
    ended = tables.jobs(using).filter(finished_at__isnull=False, awaited=True)
    done = 0
    if ended.exists():
        with sql.writing(using):
            ids = list(waiting.unlocked(ended).values_list("id", flat=True)[: sql.BATCH])
            _all(using).filter(parent_id__in=ids, state="waiting").update(state="check")
            done += tables.jobs(using).filter(id__in=ids).update(awaited=False)
    if _all(using).filter(state="check").exists():
        with sql.writing(using):
            done += _check(using)
    return done


def with_needs(using: str, ids: Sequence[int]) -> set[int]:
    """Those of the jobs that have an unmet dependency."""
    unmet = Exists(_all(using).filter(job_id=OuterRef("id"), state__in=UNMET))
    return set(tables.jobs(using).filter(unmet, id__in=ids).values_list("id", flat=True))


def reopen(using: str, ids: Sequence[int]) -> None:
    """For retried jobs: what they wait for, and what still waits for them, is checked again."""
    _all(using).filter(job_id__in=ids, state="waiting").update(state="check")
    blocked = tables.jobs(using).filter(id=OuterRef("job_id"), status="blocked", turn=None)
    dependants = _all(using).filter(parent_id__in=ids)
    (dependants.filter(state="waiting") | dependants.filter(Exists(blocked))).update(state="check")


def forget(using: str, ids: Sequence[int]) -> None:
    """For jobs that are being deleted: their dependants are checked against their absence."""
    _all(using).filter(job_id__in=ids).only("id").delete()
    unmet = _all(using).filter(parent_id__in=ids, state__in=UNMET)
    succeeded = tables.jobs(using).filter(id=OuterRef("parent_id"), status="succeeded")
    if unmet.update(state="check"):
        unmet.filter(Exists(succeeded)).update(needs_success=False)
        wakeups.send(connections[using], wakeups.PROMOTE)


def is_needed(using: str) -> Exists:
    """For a queryset of jobs: whether an unfinished job depends on this one."""
    return Exists(_all(using).filter(parent_id=OuterRef("id"), job__status__in=UNFINISHED))


def _check(using: str) -> int:
    to_check = _all(using).filter(state="check").select_for_update(skip_locked=True)
    batch = list(to_check.values_list("id", "job_id", "parent_id", "needs_success")[: sql.BATCH])
    involved = tables.jobs(using).filter(id__in={pk for row in batch for pk in row[1:3]})
    # The dependant's lock makes promoters take turns, so the last of them sees every need met.
    locked = {
        pk: (status, turn, method)
        for pk, status, turn, method in waiting.unlocked(involved).values_list(
            "id", "status", "turn", "method"
        )
    }
    busy = set(involved.values_list("id", flat=True)) - locked.keys()

    states, awaited, candidates, doomed = defaultdict(list), set(), set(), {}
    for pk, job, parent, needs_success in batch:
        if job in busy or parent in busy:
            continue
        status = locked[parent][0] if parent in locked else "deleted"
        states["met" if _is_met(status, needs_success) else "waiting"].append(pk)
        if status in UNFINISHED:
            awaited.add(parent)
        elif job in locked and locked[job][:2] == ("blocked", None):
            candidates.add(job)
            if needs_success and status in ("cancelled", "deleted"):
                doomed[job] = f"Cancelled: job {parent}, which it waited for, was {status}."

    for state, ids in states.items():
        _all(using).filter(id__in=ids).update(state=state)
    tables.jobs(using).filter(id__in=awaited).update(awaited=True)
    for reason in set(doomed.values()):
        waiting.cancel(using, [job for job in doomed if doomed[job] == reason], reason)
    if unblocked := [*(candidates - with_needs(using, [*candidates]))]:
        tables.jobs(using).filter(id__in=unblocked).update(**transitions.unblock())
        waiting.promote(using, unblocked)
    # A claim passes over a ready job while it is locked here.
    passed_over = {method for status, _, method in locked.values() if status == "ready"}
    wakeups.send(connections[using], *passed_over)
    return sum(map(len, states.values()))


def _is_met(status: str, needs_success: bool) -> bool:
    return status == "succeeded" or (not needs_success and status in (*FINAL, "deleted"))


def _all(using: str) -> QuerySet[tables.Dependency]:
    return tables.Dependency.objects.using(using)
