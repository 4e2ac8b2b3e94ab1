"""Claims ready jobs, and records the last round's successes in the same statement."""

from __future__ import annotations

import re
import secrets
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from importlib.resources import files
from typing import Any, NamedTuple

from django.conf import settings

from task_coordinator.config.registry import Handler
from task_coordinator.db import database
from task_coordinator.db.base import Updated
from task_coordinator.models import Job
from task_coordinator.models.attempt_context import AttemptContext
from task_coordinator.store import instances, wakeups
from task_coordinator.store.attempts import overruns, successes
from task_coordinator.store.attempts.claims import ROW, Claim, as_duration
from task_coordinator.store.attempts.exclusions import Exclusion, Scope
from task_coordinator.store.cluster import limits
from task_coordinator.values import instants
from task_coordinator.values.payloads import Encoded
from task_coordinator.values.statuses import Status

CLAIM_FILE = files(__package__) / "claim.sql"
_CLAIM = re.sub(r"(?m)^\s*(--|\\).*\n", "", CLAIM_FILE.read_text()).rstrip(";\n")
#: What it returns, in the same order.
_COLUMNS = (
    *ROW,
    *("tick", "priority", "created_at", "started_at"),
    *("params", "error", "progress", "idempotency_key"),
)
#: How many bytes of stored params one round may prefetch.
_PREFETCH_BYTES = 2**20

_HEADS = f"""SELECT method, -priority, run_at, id,
        run_at > statement_timestamp() OR (serial_key IS NOT NULL AND turn IS NULL)
    FROM task_coordinator_job WHERE id = ANY(ARRAY(
        SELECT (
            SELECT id FROM task_coordinator_job
            WHERE status = '{Status.READY}' AND method = value AND (-priority) >= :rank
            ORDER BY (-priority), run_at, id LIMIT 1)
        FROM unnest(:methods::text[]) AS served(value)
        WHERE value NOT IN (SELECT method FROM task_coordinator_pause)))"""


class Position(NamedTuple):
    """A point in the order of a method's ready jobs. The rank is the priority, negated."""

    rank: int
    run_at: datetime
    id: int


START = Position(-(2**15), instants.EARLIEST, 0)
LAST_RANK = 2**15 - 1


class Head(NamedTuple):
    """A method's first ready job."""

    position: Position
    #: Whether an update() has left it ready, though it is not due or lacks its serial key's turn.
    must_wait: bool = False


@dataclass(frozen=True)
class Claimant:
    processor: int
    worker: int
    context: AttemptContext


class Request(NamedTuple):
    """The values of `claim.sql`'s parameters, where it says what they mean."""

    handler: Handler
    free: int
    most: int
    position: Position = START
    worst_rank: int = LAST_RANK


class Round(NamedTuple):
    claims: Sequence[Claim] = ()
    #: Where the next claim of the method can resume, or None if no job was left.
    position: Position | None = None
    recorded: Updated = successes.NONE
    #: Set if a limit held jobs back.
    full: limits.Full | None = None


def heads(using: str, methods: Collection[str], best_rank: int = START.rank) -> dict[str, Head]:
    """The first ready job, from that rank on, of each method that has one and is not paused."""
    rows = database(using).run(_HEADS, methods=[*methods], rank=best_rank)
    return {
        method: Head(Position(rank, instants.from_database(run_at), pk), bool(must_wait))
        for method, rank, run_at, pk, must_wait in rows
    }


def claim(
    using: str, claimant: Claimant, request: Request, succeeded: Sequence[Claim] = ()
) -> Round:
    if not request.handler.is_limited:
        return _claim(using, claimant, request, succeeded)
    with database(using).transaction():
        recorded = successes.record(using, succeeded)
        room, full = limits.room(using, request.handler, request.free)
        done = _claim(using, claimant, request._replace(free=room, most=room)) if room else Round()
        limits.use(using, request.handler, [claim.job.started_at for claim in done.claims])
    return done._replace(recorded=recorded, full=full if len(done.claims) == room else None)


def _claim(
    using: str, claimant: Claimant, request: Request, succeeded: Sequence[Claim] = ()
) -> Round:
    handler, position = request.handler, request.position
    # Random, as a failover can issue the same ids and attempt numbers again.
    token = secrets.randbits(63)
    shared = {"method": handler.method, "processor": claimant.processor, "worker": claimant.worker}
    params = {
        **shared,
        "token": token,
        "rank": position.rank,
        "run_at": position.run_at,
        "id": position.id,
        "worst_rank": request.worst_rank,
        "free": request.free,
        "most": request.most,
        "prefetch_bytes": _PREFETCH_BYTES,
    }
    sent = time.monotonic()
    recorded, rows = successes.record_and_run(using, succeeded, _CLAIM, params)
    if not rows:
        return Round(recorded=recorded)

    claimed = time.monotonic()
    rows.sort()  # RETURNING has no order.
    shared |= {
        "status": Status.RUNNING.value,
        "claim": token,
        "_context": (claimant.context, token),
    }
    build = _builder(using, shared)
    claims = [Claim(row, build, token, handler, claimed) for row in rows]
    if others := [claim for claim in claims if claim.needs_lookups]:
        overruns.detect(using, others)
        _load_relations(using, others)
        for claim in others:
            _settle_exclusions(claim, sent)
    if len(rows) < request.free:
        return Round(claims, None, recorded)
    rank, run_at, pk, *_ = rows[-1]
    return Round(claims, Position(rank, instants.from_database(run_at), pk + 1), recorded)


def _builder(using: str, shared: dict[str, Any]) -> Callable[[Sequence[Any]], Job]:
    build_as_read = instances.builder(using, shared, _COLUMNS)
    has_local_times = not settings.USE_TZ

    def build(row: Sequence[Any]) -> Job:
        job = build_as_read(row)
        values = job.__dict__
        values["params"] = Encoded(values["params"])
        if values["progress"]:
            values["progress"] = Encoded(values["progress"])
        if values["timeout"] is not None:
            values["timeout"] = as_duration(values["timeout"])
        if has_local_times or type(values["run_at"]) is str:
            for name in ("run_at", "created_at", "started_at", "tick"):
                if values[name]:
                    values[name] = instants.for_users(instants.from_database(values[name]))
        return job

    return build


def _load_relations(using: str, claims: list[Claim]) -> None:
    """Loads what a handler will read from this database, where a router might choose a replica."""
    for name in ("original", "interval_lock"):
        relation: Any = Job._meta.get_field(name)
        if ids := {vars(claim.job)[relation.attname] for claim in claims} - {None}:
            related = relation.related_model.objects.using(using).in_bulk(ids)
            for claim in claims:
                target = related.get(vars(claim.job)[relation.attname])
                relation.set_cached_value(claim.job, target and target.pin())


def _settle_exclusions(claim: Claim, sent: float) -> None:
    """Completes them from the job's schedule, and works out when another run may replace it."""

    def completed(exclusion: Exclusion) -> Exclusion:
        job = claim.job
        if exclusion.scope is not Scope.SCHEDULE or not (job.interval_lock and job.started_at):
            return exclusion
        until_tick = instants.aware(job.interval_lock.next_run_at) - instants.aware(job.started_at)
        topic = wakeups.TICK if job.interval_lock.catch_up == "all" else None
        return exclusion._replace(topic=topic, wanted_at=sent + until_tick.total_seconds())

    claim.exclusions = tuple(map(completed, claim.exclusions))
    claim.replaceable_at = min([claim.replaceable_at, *(e.wanted_at for e in claim.exclusions)])
