"""Adds jobs that have an idempotency key or a dedupe key.

A key belongs to a method and, in a queue of Django's tasks, to one task. The stored job that has a
new job's key is its twin. Each pass looks for twins and inserts the other jobs. A unique index
refuses a job whose twin another caller has added meanwhile, and the next pass finds that twin.

An idempotency key must hold, so its insert waits for the other caller's transaction to end.

A dedupe key only saves work, so it never waits for a lock, which could deadlock. It tries again for
a moment instead. Then it adds a second job, outside the unique index, which later calls can find.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from django.db.models import Value

from task_coordinator.config import queues, registry
from task_coordinator.db import batching, database
from task_coordinator.models import Job, expressions
from task_coordinator.store import instances, querysets, transitions, wakeups
from task_coordinator.store.jobs import control
from task_coordinator.store.rows import Rows
from task_coordinator.store.waiting import cancelling
from task_coordinator.values import instants
from task_coordinator.values.payloads import Encoded
from task_coordinator.values.statuses import Status

#: In seconds. With its last pass, a dedupe key must have waited for less than 100 ms.
MOST_DEDUPE_SECONDS, _DEDUPE_PAUSE = 0.08, 0.005
_IDEMPOTENCY_PASSES = 100
_MERGE = """UPDATE task_coordinator_job SET params = :params::jsonb, run_at = :run_at::timestamptz,
    expires_at = :expires_at::timestamptz WHERE id = :id RETURNING id"""


class _Key(NamedTuple):
    task: str
    value: str


def is_held_by_index(method: str) -> bool:
    """False for a handler that is named like a queue, whose param "task" the index misreads."""
    return not method.startswith(queues.PREFIX) or method in registry.task_queues()


def add_idempotent(using: str, rows: Rows) -> tuple[list[Job], list[int]]:
    """The job that stands for each row, and the ids of those that are new."""
    call = _Call(using, rows, "idempotency_key")
    pending = sorted([*call.keyless, *(indexes[0] for indexes in call.by_key.values())])
    for _ in range(_IDEMPOTENCY_PASSES):
        twins = dict(call.load(call.find(pending)))
        call.answer(twins)
        if not (pending := call.insert([n for n in pending if n not in twins])):
            return call.result()
    call.insert_all(pending)  # It is not a key that refuses them. The database will say what does.
    return call.result()


def add_deduplicated(using: str, rows: Rows) -> tuple[list[Job], list[int]]:
    """As `add_idempotent`."""
    call = _Call(using, rows, "dedupe_key")
    pending = sorted([*call.keyless, *map(call.merge_repeats, call.by_key.values())])
    pending = _merge_or_insert(call, pending)
    deadline = time.monotonic() + MOST_DEDUPE_SECONDS - _DEDUPE_PAUSE
    while pending and time.monotonic() < deadline:
        time.sleep(_DEDUPE_PAUSE)
        pending = _merge_or_insert(call, pending)
    call.insert_all(pending, dedupe_unique=None)
    return call.result()


def existing(using: str, rows: Rows) -> list[Job]:
    """The job with each row's idempotency key, or nothing unless every row has one."""
    call = _Call(using, rows, "idempotency_key")
    twins = dict(call.load(call.find(range(rows.count))))
    return [twins[n] for n in range(rows.count)] if len(twins) == rows.count else []


class _Call:
    """The rows of one call. They are named by their indexes."""

    def __init__(self, using: str, rows: Rows, column: str) -> None:
        self.using, self._rows, self._column = using, rows, column
        self.jobs = rows.as_jobs(using)
        self._method = self.jobs[0].method
        self._is_task = self._method in registry.task_queues()
        self._keys = [
            self._key(value, self._is_task and job.params.get("task"))
            for job, value in zip(self.jobs, rows.each(column), strict=True)
        ]
        self.by_key: dict[_Key | None, list[int]] = defaultdict(list)
        for n, key in enumerate(self._keys):
            self.by_key[key].append(n)
        self.keyless = self.by_key.pop(None, [])
        self._answers: dict[int, Job] = {}
        self._added: list[int] = []

    def merge_repeats(self, indexes: list[int]) -> int:
        """Of rows with one dedupe key, the first to be due gets the last one's params."""
        if len(indexes) == 1:
            return indexes[0]
        first = min(indexes, key=lambda n: instants.aware(self.jobs[n].run_at))
        params = self._rows.columns["params"]
        params[first] = self.jobs[first].params = params[indexes[-1]]
        return first

    def params(self, n: int) -> Encoded:
        return Encoded(self._rows.columns["params"][n])

    def find(self, indexes: Sequence[int]) -> dict[int, int]:
        """For the id of each twin, the row whose twin it is. Nothing is locked."""
        wanted = {key: n for n in indexes if (key := self._keys[n])}
        of_method = querysets.jobs(self.using).filter(method=self._method)
        task = expressions.task_path() if self._is_task else Value("")
        found = {}
        for values in batching.split([*{key.value for key in wanted}]):
            stored = of_method.filter(**{f"{self._column}__in": values})
            for pk, value, path in stored.values_list("id", self._column, task):
                if (key := self._key(value, path)) in wanted:
                    found[pk] = wanted[key]
        return found

    def load(self, found: dict[int, int], lock: bool = False) -> list[tuple[int, Job]]:
        """Each twin with its row. With `lock`, one that another transaction holds is left out."""
        jobs = querysets.jobs(self.using)
        jobs = querysets.lock_skipping(jobs) if lock else jobs
        return [
            (found[job.id], job.pin())
            for ids in batching.split(sorted(found))
            for job in jobs.filter(id__in=ids).order_by("id")
            if getattr(job, self._column) is not None  # A claim clears a dedupe key.
        ]

    def answer(self, jobs: dict[int, Job]) -> None:
        self._answers |= jobs

    def insert(self, indexes: list[int]) -> list[int]:
        """Returns the rows that a unique index refused."""
        if not indexes:
            return []
        rows = self._rows.take(indexes)
        if len(indexes) > 1 and (ids := database(self.using).reserve_ids(Job, len(indexes))):
            rows.columns["id"] = ids
            # Insert in the order of the keys, so that two such calls cannot deadlock.
            keys = [self._keys[n] or _Key("", "") for n in indexes]
            rows = rows.take(sorted(range(len(keys)), key=keys.__getitem__))
        ids = rows.insert_new(self.using, Job)
        inserted = dict(zip(indexes, ids, strict=False))
        if len(ids) < len(indexes):
            inserted = self._match(indexes, ids)
        self._note_added(inserted)
        return [n for n in indexes if n not in inserted]

    def insert_all(self, indexes: list[int], **columns: None) -> None:
        if indexes:
            rows = self._rows.take(indexes)
            rows.columns |= {name: [None] * rows.count for name in columns}
            self._note_added(dict(zip(indexes, rows.insert(self.using, Job), strict=True)))

    def result(self) -> tuple[list[Job], list[int]]:
        by_key = {self._keys[n]: job for n, job in self._answers.items()}
        jobs = [by_key[key] if key else self._answers[n] for n, key in enumerate(self._keys)]
        return jobs, sorted(self._added)

    def _match(self, indexes: list[int], ids: list[int]) -> dict[int, int]:
        """Which rows got these ids. Those with no key were all inserted, in order."""
        new = set(ids)
        keyed = {n: pk for pk, n in self.find(indexes).items() if pk in new}
        keyless = [n for n in indexes if self._keys[n] is None]
        return keyed | dict(zip(keyless, sorted(new - {*keyed.values()}), strict=True))

    def _note_added(self, ids: dict[int, int]) -> None:
        for n, pk in ids.items():
            self.jobs[n].id = pk
            self._answers[n] = self.jobs[n]
        self._added += ids.values()

    @staticmethod
    def _key(value: str | None, task: object) -> _Key | None:
        return None if value is None else _Key(str(task or "")[: expressions.LONGEST_TASK], value)


def _merge_or_insert(call: _Call, pending: list[int]) -> list[int]:
    """Returns the rows that another transaction holds up."""
    found = call.find(pending)
    twins = call.load(found, lock=True)
    locked = set(found.values()) - {n for n, _ in twins}
    merged = _merge(call, twins)
    new = refused = [n for n in pending if n not in merged and n not in locked]
    if new:
        with database(call.using).unless_locked():
            refused = call.insert(new)
    return sorted([*locked, *refused])


def _merge(call: _Call, twins: list[tuple[int, Job]]) -> dict[int, Job]:
    """Gives each locked twin its row's params and the earlier time. Returns a twin for each row.

    A key with a second job has two twins. Both get the params, or the later could run the older.
    """
    using = call.using
    if any(twin.expires_at for _, twin in twins):
        # Cancel an expired twin, or the new params would go with a job that cannot start.
        now = database(using).now()
        expired = {twin.id for _, twin in twins if _has_expired(twin, now)}
        cancelling.cancel(using, expired, cancelling.EXPIRED)
        twins = [(n, twin) for n, twin in twins if twin.id not in expired]
    changes = []
    for n, twin in twins:
        run_at = min(instants.aware(twin.run_at), instants.aware(call.jobs[n].run_at))
        values = {"params": call.params(n), **control.times_when_moved(twin, run_at)}
        instances.update(twin, values)
        changes.append({"id": twin.id, **values})
    database(using).update_each(_MERGE, changes)
    # Wake the workers afterwards, as a claim passes over a ready job while it is locked here.
    wakeups.send(using, *{twin.method for _, twin in twins if twin.status == Status.READY})
    early = {twin.id: twin for _, twin in twins if twin.status == Status.SCHEDULED}
    for moved in transitions.PROMOTE.apply(using, early):
        early[moved.id].status = moved.status
    call.answer(merged := dict(twins))
    return merged


def _has_expired(job: Job, now: datetime) -> bool:
    return job.expires_at is not None and instants.aware(job.expires_at) <= now
