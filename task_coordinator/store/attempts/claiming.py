"""Claims ready jobs, and records the last round's successes in the same statement."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from typing import Any, NamedTuple

from django.conf import settings
from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import BooleanField, F, Func, IntegerField
from django.db.models.expressions import RawSQL

from task_coordinator.config.registry import Handler
from task_coordinator.db import clock, sql
from task_coordinator.store import tables, transitions, wakeups
from task_coordinator.store.attempts import overruns, successes
from task_coordinator.store.attempts.claims import (
    NOTHING,
    ROW,
    AttemptContext,
    Claim,
    Recorded,
    as_duration,
)
from task_coordinator.store.cluster import limits
from task_coordinator.store.jobs.rows import job_builder
from task_coordinator.values.payloads import Encoded

#: How many bytes of stored params one round may claim ahead.
_PREFETCH_BYTES = 2**20
_COLUMNS = (
    *ROW,
    *("priority", "created_at", "started_at", "params", "error", "progress"),
    *("idempotency_key", "interval_lock_id"),
)
_EXPRESSIONS = {
    "rank": "-priority AS rank",
    "params": "CAST(params AS text) AS params",
    "progress": "CAST(progress AS text) AS progress",
}


class Position(NamedTuple):
    """A place in a method's ready jobs. The rank is the priority, negated."""

    rank: int
    run_at: datetime
    id: int


START = Position(-(2**15), datetime(1900, 1, 1, tzinfo=UTC), 0)
LAST_RANK = 2**15 - 1


@dataclass(frozen=True)
class Claimant:
    processor: int
    worker: int
    context: AttemptContext


@dataclass(slots=True)
class Request:
    handler: Handler
    #: How many jobs may be of any kind, and how many may be claimed in all.
    free: int
    most: int
    position: Position = START
    worst_rank: int = LAST_RANK


@dataclass(slots=True)
class Round:
    claims: list[Claim] = field(default_factory=list)
    #: Where the next claim of the method can resume, or None if no job was left.
    position: Position | None = None
    recorded: Recorded = NOTHING
    #: If a limit held jobs back: in how many seconds it may have room, as far as is known.
    retry_in: float | None = None


class Head(NamedTuple):
    position: Position
    #: Whether an update() has left it ready, though it is not due or lacks its serial key's turn.
    must_wait: bool


def heads(using: str, methods: Collection[str], best_rank: int = START.rank) -> dict[str, Head]:
    """The first ready job, from that rank on, of each method that has one and is not paused."""
    connection = connections[using]
    params = {"methods": sql.array(connection, [*methods]), "rank": best_rank}
    return {
        method: Head(Position(rank, _instant(connection, at), pk), not may_start)
        for method, rank, at, pk, may_start in sql.run(
            connection, _heads_sql(sql.dialect(connection)), params
        )
    }


def _may_start(dialect: sql.Dialect) -> str:
    return f"run_at <= {dialect.now} AND (serial_key IS NULL OR turn IS NOT NULL)"


def claim(
    using: str, claimant: Claimant, request: Request, succeeded: Sequence[Claim] = ()
) -> Round:
    connection = connections[using]
    handler = request.handler
    if connection.vendor == "postgresql" and not handler.is_limited:
        done = _claim(connection, claimant, request, succeeded)
    else:
        with sql.writing(using):
            recorded = successes.record(connection, succeeded)
            room, retry_in = limits.room(connection, handler, request.free)
            if room < request.free:
                request.free = request.most = room
            done = _claim(connection, claimant, request, ()) if request.most else Round()
            limits.use(connection, handler, done.claims)
        done.recorded = recorded
        if len(done.claims) == room:
            done.retry_in = retry_in
    return done


def _claim(
    connection: BaseDatabaseWrapper,
    claimant: Claimant,
    request: Request,
    succeeded: Sequence[Claim],
) -> Round:
    handler, position = request.handler, request.position
    # Random, as a failover can issue the same ids and attempt numbers again.
    token = secrets.randbits(63)
    shared = {"method": handler.method, "processor": claimant.processor, "worker": claimant.worker}
    params = shared | {
        "token": token,
        "rank": position.rank,
        "run_at": clock.for_database(position.run_at, connection),
        "id": position.id,
        "worst_rank": request.worst_rank,
        "free": request.free,
        "most": request.most,
    }
    done, sent = Round(), time.monotonic()
    statement = _claim_sql(connection.alias, request.most > request.free, bool(succeeded))
    if succeeded:
        rows = sql.run(connection, statement, params | successes.params(connection, succeeded))
        done.recorded = Recorded(*rows[0][-2:])
        if rows[0][0] is None:
            return done
    elif not (rows := sql.run(connection, statement, params)):
        return done

    claimed = time.monotonic()
    rows.sort()  # RETURNING has no order.
    rank, run_at, pk = rows[-1][:3]
    # A short batch may have stopped at a job that cannot be claimed ahead.
    if len(rows) >= request.free:
        done.position = Position(rank, _instant(connection, run_at), pk + 1)
    shared |= {"status": "running", "claim": token, "_context": (claimant.context, token)}
    build = _builder(connection, shared)
    done.claims = [Claim(row, build, token, handler, claimed) for row in rows]
    unusual = [claim for claim in done.claims if claim.is_unusual]
    if unusual or handler.concurrency:
        overruns.mark(connection, done.claims if handler.concurrency else unusual)
        _attach_relations(connection.alias, unusual, sent)
    return done


def _builder(
    connection: BaseDatabaseWrapper, shared: dict[str, Any]
) -> Callable[[Sequence[Any]], tables.Job]:
    build_raw = job_builder(connection.alias, shared, _COLUMNS)
    is_raw = connection.vendor == "sqlite" or not settings.USE_TZ

    def build(row: Sequence[Any]) -> tables.Job:
        job = build_raw(row)
        values = job.__dict__
        values["params"] = Encoded(values["params"])
        if values["progress"]:
            values["progress"] = Encoded(values["progress"])
        if is_raw:
            _convert(connection, values)
        return job

    return build


def _attach_relations(using: str, claims: list[Claim], sent: float) -> None:
    """Loads what a handler will read from this database, where a router might choose a replica."""
    for name in ("original", "interval_lock"):
        relation: Any = tables.Job._meta.get_field(name)
        if ids := {vars(claim.job)[relation.attname] for claim in claims} - {None}:
            related = relation.related_model.objects.using(using).in_bulk(ids)
            for claim in claims:
                target = related.get(vars(claim.job)[relation.attname])
                relation.set_cached_value(claim.job, target and target.pin())
    for claim in claims:
        if claim.job.interval_lock_id and (schedule := claim.job.interval_lock):
            now = clock.aware(claim.job.started_at or schedule.next_run_at)
            wait = (clock.aware(schedule.next_run_at) - now).total_seconds()
            claim.replaceable_at = min(claim.replaceable_at, sent + wait)
            if schedule.catch_up == "all":
                claim.frees += (wakeups.TICK,)


def _convert(connection: BaseDatabaseWrapper, values: dict[str, Any]) -> None:
    for name in ("run_at", "created_at", "started_at", "tick"):
        values[name] = values[name] and clock.for_users(_instant(connection, values[name]))
    values["timeout"] = as_duration(values["timeout"])


def _instant(connection: BaseDatabaseWrapper, value: datetime | str) -> datetime:
    # sqlite3 parses a column's text into a naive time where it knows the column's type.
    return clock.from_database(str(value) if connection.vendor == "sqlite" else value)


def rank() -> Func:
    """Lets the claim's index ascend in every column, so that a scan can resume at a position."""
    return Func(F("priority"), template="(-%(expressions)s)", output_field=IntegerField())


@cache
def _heads_sql(dialect: sql.Dialect) -> str:
    first = f"""SELECT (
            SELECT id FROM {tables.JOB} WHERE status = 'ready' AND method = value
            AND (-priority) >= %(rank)s ORDER BY (-priority), run_at, id LIMIT 1)
        FROM {dialect.each("methods", "text")}
        WHERE value NOT IN (SELECT method FROM task_coordinator_pause)"""
    return f"""SELECT method, -priority, run_at, id, {_may_start(dialect)}
        FROM {tables.JOB} WHERE id {dialect.one_of(first)}"""


@cache
def _claim_sql(using: str, ahead: bool, with_successes: bool) -> str:
    """Compiled once: building the queryset takes longer than running it."""
    connection = connections[using]
    dialect = sql.dialect(connection)
    # On SQLite a processor lives as long as its process, and renews no lease.
    is_fresh = "" if dialect is sql.SQLITE else "AND expires_at > statement_timestamp()"
    claimable = f"""status = 'ready' AND method = %(method)s AND {_may_start(dialect)}
        AND ((-priority), run_at, id) >= (%(rank)s, %(run_at)s, %(id)s)
        AND (-priority) <= %(worst_rank)s AND (expires_at IS NULL OR expires_at > {dialect.now})
        AND NOT EXISTS (SELECT 1 FROM task_coordinator_pause WHERE method = %(method)s)
        AND EXISTS (SELECT 1 FROM task_coordinator_lease WHERE id = %(processor)s {is_fresh})"""
    # Only a plain first attempt fits in the budget for claiming ahead.
    weight = f"""CASE WHEN attempt = 0 AND retries IS NULL AND tick IS NULL AND expires_at IS NULL
        AND COALESCE(serial_key, dedupe_key, idempotency_key) IS NULL
        THEN {dialect.size}(params) ELSE {_PREFETCH_BYTES + 1} END"""
    queryset = (
        tables.jobs(using)
        .filter(RawSQL(claimable, (), BooleanField()))
        .order_by(rank(), "run_at", "id")
        .select_for_update(skip_locked=True, no_key=True)
        .annotate(weight=RawSQL(weight if ahead else "0", (), IntegerField()))
        .values("id", "weight")
    )
    with transaction.atomic(using, savepoint=False):
        candidates, _ = queryset.query.get_compiler(using).as_sql()
    chosen = "SELECT id FROM candidates"
    if ahead:
        chosen = f"""SELECT id FROM (
                SELECT id, row_number() OVER so_far AS place, sum(weight) OVER so_far AS total
                FROM candidates WINDOW so_far AS (ROWS UNBOUNDED PRECEDING)
            ) AS weighed WHERE place <= %(free)s OR total <= {_PREFETCH_BYTES}"""
    choose = f"WITH candidates AS MATERIALIZED ({candidates} LIMIT %(most)s)"
    update = f"""UPDATE {tables.JOB} SET {transitions.claim_sql(dialect.now)}
        WHERE id {dialect.one_of(chosen)}
        RETURNING {", ".join(_EXPRESSIONS.get(column, column) for column in _COLUMNS)}"""
    if not with_successes:
        return f"{choose} {update}"
    return f"""{choose}, {successes.CTES}, claimed AS ({update})
        SELECT claimed.*, recorded.* FROM recorded LEFT JOIN claimed ON true"""
