"""Finds running jobs by who holds their claims."""

import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from django.db.models import Exists, OuterRef, QuerySet

from task_coordinator.config.conf import conf
from task_coordinator.config.registry import Handler
from task_coordinator.db import batching, database
from task_coordinator.models import Job
from task_coordinator.store import querysets
from task_coordinator.store.attempts.claims import Claim
from task_coordinator.store.cluster import leases
from task_coordinator.values.statuses import Status


class ClaimState(NamedTuple):
    token: int | None
    cancel_requested: bool


def orphans(
    using: str, handlers: Mapping[str, Handler], other_than: Collection[int] = ()
) -> list[Claim]:
    """A batch of the jobs, of these methods, whose processor has no live lease."""
    # Nobody could renew while the server was down, so all get one lease to come back.
    if database(using).uptime() <= conf().lease:
        return []
    jobs = _running(using, other_than).filter(method__in=[*handlers])
    has_lease = Exists(leases.live(using).filter(id=OuterRef("processor")))
    return _claims(jobs.filter(~has_lease), handlers)


def held_by(
    using: str,
    handlers: Mapping[str, Handler],
    processor: int,
    workers: Collection[int],
    other_than: Collection[int] = (),
) -> list[Claim]:
    """A batch of the jobs that these workers have claimed."""
    jobs = _running(using, other_than).filter(processor=processor, worker__in=workers)
    return _claims(jobs, handlers)


def claim_states(using: str, ids: Collection[int]) -> dict[int, ClaimState]:
    rows = querysets.jobs(using).filter(id__in=ids).values_list("id", "claim", "cancel_requested")
    return {pk: ClaimState(token, cancel_requested) for pk, token, cancel_requested in rows}


def _running(using: str, other_than: Collection[int]) -> QuerySet[Job]:
    return querysets.jobs_by_status(using, Status.RUNNING).exclude(id__in=other_than)


def _claims(jobs: QuerySet[Job], handlers: Mapping[str, Handler]) -> list[Claim]:
    now = time.monotonic()
    # Params are loaded only if a backoff or a receiver reads them.
    batch = jobs.defer("params", "result")[: batching.ROWS]
    return [Claim.on(job.pin(), job.claim, handlers[job.method], now) for job in batch]  # type: ignore[arg-type]
