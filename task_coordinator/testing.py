"""Helpers for a site's tests. They take the processor's own steps, in the calling thread."""

from __future__ import annotations

import logging
import signal
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import count
from math import inf
from typing import Any

from django.db import connections

from task_coordinator.config import definitions, options, registry
from task_coordinator.config.registry import Handler
from task_coordinator.db import clock, database, of_connection
from task_coordinator.exceptions import InvalidTransition, InvalidValue
from task_coordinator.execution import calling, outcomes
from task_coordinator.execution.slot_connections import clean_context
from task_coordinator.models import IntervalLock, Job
from task_coordinator.models.attempt_context import AttemptContext
from task_coordinator.processor.runtime import stop_outcomes
from task_coordinator.processor.runtime.recorder import Recorder
from task_coordinator.processor.worker.claim_policy import serving_order
from task_coordinator.scheduler import Scheduler
from task_coordinator.store.attempts import claiming, successes
from task_coordinator.store.attempts.claims import Claim, Kind
from task_coordinator.store.cluster import leases
from task_coordinator.store.jobs import control
from task_coordinator.store.schedules import editing, ticks
from task_coordinator.store.waiting import promoter
from task_coordinator.values import instants
from task_coordinator.values.durations import Duration, parse_duration
from task_coordinator.values.spelling import quote
from task_coordinator.values.statuses import Status

__all__ = ["run_jobs", "time_out"]

logger = logging.getLogger("task_coordinator")

#: Nothing renews it, and it must outlast a pause in a debugger.
_LEASE = timedelta(days=1)


def run_jobs(
    until: Duration | datetime | None = None,
    *,
    methods: Iterable[str] | str | None = None,
    schedules: bool = False,
    raise_errors: bool = True,
    max_jobs: int = 1000,
    using: str | None = None,
) -> list[Job]:
    """Runs the due jobs, and those that fall due up to `until`. Returns them as they then are."""
    handlers = registry.select(methods)
    most = options.argument("max_jobs", options.integer(1, 10**9), max_jobs)
    horizon = options.argument("until", _parse_until, until)
    using = Scheduler(using).database
    ran: dict[int, Job] = {}
    with _claimant(using, handlers) as claimant, ExitStack() as clock_changes:
        finder = _JobFinder(using, handlers, claimant, horizon, schedules, clock_changes)
        for _ in range(most):
            if (claim := finder.next_claim()) is None:
                break
            ran[claim.id] = claim.job
            exception = _attempt(using, claim, claimant.context)
            if exception is not None and (raise_errors or isinstance(exception, KeyboardInterrupt)):
                raise exception
        else:
            logger.warning("run_jobs() stopped at max_jobs (%d). More jobs may be due.", most)
    stored = Job.objects.using(using).in_bulk(ran)
    return [stored.get(pk, job).pin() for pk, job in ran.items()]


def time_out(job: Job) -> Job:
    """Acts out the death of the job's worker, without calling its handler. Refreshes the job."""
    if not isinstance(job, Job):
        raise InvalidValue(f"{quote(job)} is not a job. Load one with Job.objects.get(pk=...).")
    using = job.database
    job.refresh_from_db(using)
    handler = registry.known().get(job.method) or registry.declared(job.method)
    if job.status == Status.RUNNING:
        claim = Claim.on(job, job.claim, handler, time.monotonic())  # type: ignore[arg-type]
    else:
        claim = _claim_by_id(using, job, handler)
    outcomes.conclude(claim, stop_outcomes.crashed(-signal.SIGKILL))
    with _committing():
        _record(Recorder(using, revoke=True), claim)
    job.refresh_from_db(using)
    return job


class _JobFinder:
    """Finds the next job, and puts the clock forward whenever none is due."""

    def __init__(
        self,
        using: str,
        handlers: Mapping[str, Handler],
        claimant: claiming.Claimant,
        until: timedelta | datetime,
        with_schedules: bool,
        clock_changes: ExitStack,
    ) -> None:
        self._using, self._handlers, self._claimant = using, handlers, claimant
        self._with_schedules, self._clock_changes = with_schedules, clock_changes
        self._served_at, self._rounds = dict.fromkeys(handlers, 0), count(1)
        if with_schedules:
            editing.save(using, [*definitions.declared().values()], claimant.processor)
        self._began = database(using).now()
        self._end = until if isinstance(until, datetime) else self._began + until
        #: The seconds that it may yet skip. The time that jobs take does not count against them,
        #: so that "10min" reaches a retry with that backoff.
        self._allowance = (self._end - self._began).total_seconds()

    def next_claim(self) -> Claim | None:
        while True:
            wait = _promote(self._using)
            heads = claiming.heads(self._using, self._handlers)
            if control.requeue(self._using, [m for m in heads if heads[m].must_wait]):
                continue
            order = sorted(serving_order(m, heads[m].position, self._served_at[m]) for m in heads)
            for *_, method in order:
                request = claiming.Request(self._handlers[method], 1, 1)
                done = claiming.claim(self._using, self._claimant, request)
                if done.claims:
                    self._served_at[method] = next(self._rounds)
                    return done.claims[0]
                if done.full and done.full.retry_in is not None:
                    wait = min(wait, done.full.retry_in)
            if not self._tick(wait):
                if wait > self._allowance:
                    return None
                self._skip(wait)

    def _tick(self, within: float) -> bool:
        """Takes the next tick, if it comes within that many seconds."""
        if not self._with_schedules:
            return False
        unserved = IntervalLock.objects.using(self._using).exclude(method__in=[*self._handlers])
        ignored = set(unserved.values_list("id", flat=True))
        while (instant := ticks.look(self._using, ignored).at) and instant <= self._end:
            if (wait := (instant - database(self._using).now()).total_seconds()) > within:
                break
            self._skip(wait)
            known = len(ignored)
            # As of the tick itself, so that a slow test machine misses none.
            ticked = ticks.tick(self._using, max(instant, self._began), ignored)
            if ticked > len(ignored) - known:
                return True
            if not ticked:
                break
        return False

    def _skip(self, seconds: float) -> None:
        if seconds > 0:
            self._allowance -= seconds
            self._clock_changes.enter_context(clock.running_ahead(timedelta(seconds=seconds)))


def _parse_until(value: object) -> timedelta | datetime:
    if isinstance(value, datetime):
        return instants.parse_instant(value)
    return timedelta(0) if value is None else parse_duration(value)


@contextmanager
def _claimant(using: str, methods: Iterable[str]) -> Iterator[claiming.Claimant]:
    profile = leases.Profile([*methods], [], 1)
    leases.renew(using, profile, _LEASE)
    try:
        yield claiming.Claimant(profile.id, 1, AttemptContext(lambda: False, lambda: None))
    finally:
        if not database(using).has_failed_transaction():
            leases.give_back(using, profile.id)


def _promote(using: str) -> float:
    """Moves on every waiting job that can be. Returns the seconds until another can."""
    with _committing():
        while (work := promoter.look(using)).seconds_until_work <= 0:
            if not promoter.Promoter(using).advance(work):
                return inf
    return work.seconds_until_work


def _claim_by_id(using: str, job: Job, handler: Handler) -> Claim:
    is_early = job.status == Status.READY and instants.aware(job.run_at) > database(using).now()
    if job.status == Status.SCHEDULED or is_early:
        job.reschedule()
    _promote(using)
    job.refresh_from_db(using)
    if job.status != Status.READY:
        raise InvalidTransition(
            f"Job {job.pk} is {job.status}, and cannot time out: no processor would be running it."
        )
    position = claiming.Position(-job.priority, instants.aware(job.run_at), job.pk)
    unlimited = replace(handler, concurrency=None, rate_limit=None)
    with _claimant(using, [job.method]) as claimant:
        claims = claiming.claim(using, claimant, claiming.Request(unlimited, 1, 1, position)).claims
    if not claims:
        raise InvalidTransition(f"Job {job.pk} cannot start, as its method is paused. Resume it.")
    return claims[0]


def _attempt(using: str, claim: Claim, context: AttemptContext) -> BaseException | None:
    """Runs and records the attempt. Returns what its handler, or a hook of it, raised."""
    try:
        with _committing(), _savepoints():
            clean_context().run(calling.run, claim, calling.Guard())
        exception = claim.outcome.exception
    except Exception as error:
        exception = claim.outcome.exception or error
        if claim.committed:
            logger.exception("%s succeeded, then an on_commit hook raised", claim.job)
        else:  # Outside a test's transaction, the hook would have raised in the handler.
            outcomes.conclude(claim, outcomes.of_exception(exception))
    recorder = Recorder(using)
    with _committing():
        recorder.save_progress(context)
        is_success = claim.outcome.kind is Kind.SUCCEEDED
        if claim.committed or (is_success and successes.record(using, [claim]).rows):
            recorder.report_successes([claim])
        else:
            _record(recorder, claim)
    return exception


def _record(recorder: Recorder, claim: Claim) -> None:
    for _, refusal in recorder.record([claim]).refused:
        raise refusal


def _in_test_transactions() -> list[Any]:
    return [each for each in connections.all(initialized_only=True) if each.in_atomic_block]


@contextmanager
def _committing() -> Iterator[None]:
    """Runs the on_commit hooks that the block adds to a transaction which will never commit."""
    marks = [(connection, len(connection.run_on_commit)) for connection in _in_test_transactions()]
    try:
        yield
        while pending := [(each, mark) for each, mark in marks if each.run_on_commit[mark:]]:
            connection, mark = pending[0]
            _, hook, is_robust = connection.run_on_commit.pop(mark)
            try:
                with _savepoints():
                    hook()
            except Exception:
                if not is_robust:
                    raise
                logger.exception("The on_commit hook %r raised", hook)
    finally:
        for connection, mark in marks:
            del connection.run_on_commit[mark:]


@contextmanager
def _savepoints() -> Iterator[None]:
    """Keeps a database error in the block from ruining the test's transaction.

    atomic() would also undo the writes of a block that merely raises, and forbid durable ones.
    """
    savepoints = [(connection, connection.savepoint()) for connection in _in_test_transactions()]
    try:
        yield
    finally:
        for connection, savepoint in savepoints:
            if of_connection(connection).has_failed_transaction():
                connection.needs_rollback = False
                connection.savepoint_rollback(savepoint)
            connection.savepoint_commit(savepoint)
