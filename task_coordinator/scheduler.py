"""Adds jobs and schedules: everything is validated before the first statement is sent."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from datetime import datetime
from typing import Any, TypeAlias, TypedDict, Unpack
from uuid import UUID

from asgiref.sync import sync_to_async
from django.core.exceptions import ValidationError
from django.db import DatabaseError, router
from django.db.models import QuerySet

from task_coordinator.config import definitions, options, registry
from task_coordinator.config.conf import conf, parse_alias
from task_coordinator.config.options import argument, optional
from task_coordinator.db import compat, errors
from task_coordinator.exceptions import InvalidParams, InvalidValue
from task_coordinator.models import IntervalLock, Job
from task_coordinator.store.cluster import pauses
from task_coordinator.store.jobs import adding
from task_coordinator.store.jobs.new_jobs import KEYS, NOW, NewJobs
from task_coordinator.store.schedules import editing
from task_coordinator.values import instants, payloads
from task_coordinator.values.durations import (
    NO_LIMIT,
    Duration,
    parse_duration,
    parse_positive_duration,
)
from task_coordinator.values.spelling import quote, suggest

Params: TypeAlias = dict[str, Any]
Key: TypeAlias = str | int | UUID | Callable[[Params], str | int | UUID | None] | None
RunAt: TypeAlias = datetime | Callable[[Params], datetime | None] | None
Parents: TypeAlias = Job | int | Iterable[Job | int] | None


class JobOptions(TypedDict, total=False):
    delay: Duration | Callable[[Params], Duration | None] | None
    priority: int | None
    timeout: Duration | None
    expires: Duration | None
    idempotency_key: Key
    dedupe_key: Key
    serial_key: Key
    after: Parents
    after_finished: Parents


class Scheduler:
    """Schedules on the database `using`, or else on the one that the routers write jobs to."""

    def __init__(self, using: str | None = None) -> None:
        self.using = argument("using", optional(parse_alias), using)

    @property
    def database(self) -> str:
        return self.using or router.db_for_write(Job)

    def schedule(
        self,
        method: str,
        params: Params | None = None,
        run_at: datetime | None = None,
        **keywords: Unpack[JobOptions],
    ) -> Job:
        """Adds a job, as part of the current transaction if there is one."""
        handler = registry.declared(method)
        encoded = payloads.encode_params(params, conf().max_payload_bytes)
        return self._add(handler, [params], [encoded], run_at, keywords)[0]

    async def aschedule(
        self,
        method: str,
        params: Params | None = None,
        run_at: datetime | None = None,
        **keywords: Unpack[JobOptions],
    ) -> Job:
        return await sync_to_async(self.schedule)(method, params, run_at, **keywords)

    def schedule_many(
        self,
        method: str,
        params: Iterable[Params | None],
        run_at: RunAt = None,
        **keywords: Unpack[JobOptions],
    ) -> list[Job]:
        """Adds a job for each params, or none at all. A key or a time may be a function of them."""
        handler = registry.declared(method)
        if isinstance(params, Mapping | str) or not isinstance(params, Iterable):
            raise InvalidParams("schedule_many() takes an iterable of params, one dict a job.")
        limit, encode = conf().max_payload_bytes, payloads.encode_params
        encoded: list[payloads.Encoded] = []
        kept: list[Params | None] = []
        is_list = isinstance(params, list | tuple)
        must_keep = not is_list and any(map(callable, (run_at, *keywords.values())))
        try:
            # Encoded and copied as they come, as a generator may reuse one dict.
            for item in params:
                encoded.append(encode(item, limit))
                if must_keep:
                    kept.append(deepcopy(item))
        except InvalidParams as error:
            raise InvalidParams(f"Item {len(encoded)}: {error}") from None
        return self._add(handler, params if is_list else kept, encoded, run_at, keywords)

    def every(
        self, name: str, method: str | None = None, params: Params | None = None, **rule: Any
    ) -> IntervalLock:
        """Creates or updates a schedule. It takes the options of an entry in JOB_SCHEDULES."""
        definition = definitions.validate(name, {"method": method, "params": params, **rule})
        if name in definitions.entries():
            raise ValidationError(definitions.belongs_to_settings(name))
        using = self.database
        try:
            editing.save(using, [definition])
        except DatabaseError as error:
            _explain(error)
            raise
        return IntervalLock.objects.using(using).get(name=name).pin()

    def pause(self, method: str) -> None:
        """No processor claims a job of the method until it is resumed. Running jobs go on."""
        if method not in registry.known():
            registry.require(method)
        pauses.pause(self.database, method)

    def resume(self, method: str) -> None:
        if not pauses.resume(self.database, method) and method not in registry.known():
            registry.require(method)

    def _add(
        self,
        handler: registry.Handler,
        params: Iterable[Params | None],
        encoded: list[payloads.Encoded],
        run_at: RunAt,
        keywords: Mapping[str, Any],
    ) -> list[Job]:
        using = self.database
        new = NewJobs(handler.method, encoded, handler.priority, expires=handler.expires)
        if keywords or run_at is not None:
            _apply(new, {"run_at": run_at, **keywords}, params, using)
        try:
            return adding.add(using, new)
        except DatabaseError as error:
            _explain(error)
            raise


def _explain(error: DatabaseError) -> None:
    if errors.is_missing_table(error):
        error.add_note("The tables of task_coordinator are missing. Run: manage.py migrate")


def _apply(
    new: NewJobs, keywords: Mapping[str, Any], params: Iterable[Params | None], using: str
) -> None:
    for name in keywords:
        if name != "run_at" and name not in JobOptions.__annotations__:
            hint = suggest(name, ("run_at", *JobOptions.__annotations__))
            raise TypeError(f"Unknown keyword {quote(name)}. {hint} A job's data goes in params.")

    def per_job(name: str, parser: options.Parser, default: Any = None) -> Any:
        def parse(value: object) -> Any:
            return default if value is None else argument(name, parser, value)

        value = keywords.get(name)
        return [parse(value(item or {})) for item in params] if callable(value) else parse(value)

    if keywords["run_at"] is None:
        new.due = per_job("delay", parse_duration, NOW)
    elif keywords.get("delay") is None:
        new.due = per_job("run_at", instants.parse_instant, NOW)
    else:
        raise InvalidValue("Give run_at or delay, not both.")
    if keywords.get("priority") is not None:
        new.priority = argument("priority", options.parse_priority, keywords["priority"])
    limit = optional(parse_positive_duration)
    if "timeout" in keywords:
        new.timeout = argument("timeout", limit, keywords["timeout"]) or NO_LIMIT
    if "expires" in keywords:
        new.expires = argument("expires", limit, keywords["expires"])
    new.idempotency_key, new.dedupe_key, new.serial_key = (
        per_job(name, options.parse_key) for name in KEYS
    )
    new.parents = {
        pk: name == "after"
        for name in ("after_finished", "after")
        for pk in _parent_ids(name, keywords.get(name), using)
    }
    if new.idempotency_key and new.dedupe_key:
        raise InvalidValue(
            "dedupe_key cannot go with idempotency_key: a job that is merged into another would"
            " lose its idempotency_key. Give one of them."
        )
    if new.parents and new.dedupe_key:
        raise InvalidValue(
            "dedupe_key cannot go with after or after_finished: the job that already has the key"
            " would not wait for them."
        )


def _parent_ids(name: str, parents: Any, using: str) -> list[int]:
    if parents is None:
        return []
    if isinstance(parents, QuerySet) and parents.model is Job:
        parents = parents if compat.chosen_alias(parents) else parents.using(using)
        if parents.db != using:
            raise InvalidValue(f"{name}: the jobs are not in the database {quote(using)}.")
        # A flat list is taken as it is: its ids may be another column's, such as original_id.
        if not compat.is_flat_list(parents):
            return list(parents.values_list("pk", flat=True))
    ids = []
    for parent in (
        parents if isinstance(parents, Iterable) and type(parents) is not str else [parents]
    ):
        if isinstance(parent, Job) and parent.database != using:
            raise InvalidValue(f"{name}: job {parent.pk} is not in the database {quote(using)}.")
        pk = parent.pk if isinstance(parent, Job) else parent
        ids.append(argument(f"{name} takes jobs or their ids", options.integer(1, 2**63 - 1), pk))
    return ids


_default = Scheduler()
schedule = _default.schedule
aschedule = _default.aschedule
schedule_many = _default.schedule_many
every = _default.every
