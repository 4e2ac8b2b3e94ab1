"""What happened: by the ledgers, and by the rows. Times are microseconds since the epoch."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from psycopg.rows import args_row

from .project.trail import ENTRY, Event


@dataclass(slots=True)
class Run:
    """One call of a handler. It lasted at least until `end`."""

    job: int
    attempt: int
    pid: int
    claimed: int
    start: int
    end: int
    last_event: int = Event.START

    def __str__(self):
        return f"run {self.start} (job {self.job}, attempt {self.attempt}, process {self.pid})"


class Attempt(NamedTuple):
    """A row of a job's history."""

    number: int
    status: str
    error: str
    started_at: int
    finished_at: int

    @property
    def lost_its_processor(self):
        return "its processor died" in self.error


@dataclass(slots=True)
class Job:
    id: int
    method: str
    status: str
    attempt: int
    params: dict
    result: int | None = None
    finished_at: int | None = None
    serial_key: str | None = None
    idempotency_key: str | None = None
    original: int | None = None
    schedule: str | None = None
    tick: int | None = None
    #: The supervisor's pid, and the worker's number, at the last claim.
    processor: int | None = None
    worker: int | None = None
    history: list[Attempt] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)

    def __str__(self):
        return f"job {self.id} ({self.method}, {self.status})"


class Transaction(NamedTuple):
    number: int
    fate: str
    size: int
    key: str


class Freeze(NamedTuple):
    """Of a whole host. While either its supervisor or its worker runs, a job can be stopped."""

    pids: set[int]
    since: int
    until: int


class Exit(NamedTuple):
    pid: int
    code: int | None
    #: None if nobody asked it to go.
    expected: int | None
    output: str


@dataclass
class Evidence:
    jobs: dict[int, Job] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    #: The job and the time of each `possible_overrun`.
    overruns: list[tuple[int, int]] = field(default_factory=list)
    transactions: list[Transaction] = field(default_factory=list)
    #: What handlers wrote, by job, and under None what the producer wrote.
    notes: dict[int | None, list[int]] = field(default_factory=dict)
    #: Calls of cancel() and retry(), by action and job.
    requests: Counter = field(default_factory=Counter)
    #: The slots of each worker, by the pid of its supervisor.
    slots: dict[int, int] = field(default_factory=dict)
    freezes: list[Freeze] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    #: What a processor used each second, once the backlog had drained.
    idle_cost: dict[str, float] = field(default_factory=dict)

    def __post_init__(self):
        for run in sorted(self.runs, key=lambda run: run.claimed):
            if run.job in self.jobs:
                self.jobs[run.job].runs.append(run)

    def of(self, method):
        return self._by_method.get(method, [])

    def was_frozen(self, run):
        return any(
            run.pid in pids and run.claimed <= until and since <= run.end
            for pids, since, until in self.freezes
        )

    @cached_property
    def _by_method(self):
        return group(self.jobs.values(), lambda job: job.method)


def group(items, key):
    """Leaves out the items whose key is None."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    groups.pop(None, None)
    return groups


def read_trail(data):
    """The runs, and the overruns."""
    runs, overruns = {}, []
    for event, job, attempt, pid, start, at in ENTRY.iter_unpack(data):
        if event == Event.START:
            runs[job, pid, start] = Run(job, attempt, pid, at, start, start)
        elif event == Event.OVERRUN:
            overruns.append((job, at))
        else:
            run = runs[job, pid, start]
            run.end, run.last_event = at, event
    return [*runs.values()], overruns


def _us(column):
    return f"(extract(epoch FROM {column}) * 1000000)::bigint"


# Leases are deleted when their processors end, and the checker needs to know whose they were.
REMEMBER_PROCESSORS = """
    CREATE TABLE chaos_processor (id bigint, pid integer);
    CREATE FUNCTION chaos_remember() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO chaos_processor VALUES (NEW.id, NEW.pid); RETURN NULL; END';
    CREATE TRIGGER chaos_remember AFTER INSERT ON task_coordinator_lease
        FOR EACH ROW EXECUTE FUNCTION chaos_remember()"""
_JOBS = f"""SELECT job.id, job.method, status, attempt, job.params, result, {_us("finished_at")},
        serial_key, idempotency_key, original_id, schedule.name, {_us("tick")}, known.pid, worker
    FROM task_coordinator_job job
    LEFT JOIN task_coordinator_intervallock schedule ON schedule.id = interval_lock_id
    LEFT JOIN (SELECT DISTINCT * FROM chaos_processor) known ON known.id = processor"""
_HISTORY = f"""SELECT job_id, number, status, error, {_us("started_at")}, {_us("finished_at")}
    FROM task_coordinator_attempt ORDER BY id"""
_NOTES = "SELECT job_id, array_agg(text::bigint) FROM testapp_note GROUP BY job_id"


def gather(cluster, exits, idle_cost):
    with cluster.postgres.connect() as connection:
        jobs = {job.id: job for job in connection.cursor(row_factory=args_row(Job)).execute(_JOBS)}
        for job, *attempt in connection.execute(_HISTORY):
            jobs[job].history.append(Attempt(*attempt))
        notes = dict(connection.execute(_NOTES).fetchall())
    ledger = cluster.ledger
    return Evidence(
        jobs,
        *read_trail(cluster.trail.read_bytes()),
        transactions=[Transaction(**entry.data) for entry in ledger.entries("transaction")],
        notes=notes,
        requests=Counter((entry.event, entry.job) for entry in ledger.entries() if entry.job),
        slots={process.pid: host.slots for process, host in cluster.processors.items()},
        freezes=cluster.freezes,
        exits=exits,
        idle_cost=idle_cost,
    )
