"""How fast two worker processes empty a backlog."""

from ..measures import drain
from ..scenario import Scenario, Trial, at_least, times
from ..systems.celery import Celery
from ..systems.coordinator import Ours
from ..systems.django_ox import DjangoOx
from ..systems.django_tasks_db import DjangoTasksDb
from ..systems.pgqueuer import PgQueuer
from ..systems.procrastinate import Procrastinate

RETRIES = {"retries": 3}
DEFAULT = Trial(Ours(), drain, 6_000)
RETRYABLE = Trial(Ours(options=RETRIES), drain, 80_000)
# Larger batches make pgqueuer no faster, and further slots make procrastinate and django-ox slower.
PGQUEUER = Trial(PgQueuer(batch=500), drain, 50_000)
PROCRASTINATE = Trial(Procrastinate(slots=4), drain, 1_500)
CELERY = Trial(Celery(), drain, 4_000)
WRITERS = [
    Trial(Procrastinate("write", slots=4), drain, 1_000),
    Trial(DjangoOx("write", slots=2), drain, 1_000),
]
PGQUEUER_WRITER = Trial(PgQueuer("write", batch=500), drain, 3_000)


def waiting(kind, handler, references=()):
    """200 slots that are each held for 20 ms allow 10,000 jobs a second."""
    return Scenario(
        f"wait-{kind}",
        f"Handler waits 20 ms, 200 slots, {kind}",
        Trial(Ours(handler, slots=100), drain, 14_000),
        references=references,
        must=at_least(8_000),
        aim=at_least(9_500),
    )


SCENARIOS = [
    Scenario(
        "drain-retries",
        "Drain, no-op, `retries: 3`",
        RETRYABLE,
        [PGQUEUER],
        [CELERY],
        must=times(2),
        aim=times(3),
        charted=True,
    ),
    Scenario(
        "drain-async",
        "Drain, async no-op, `retries: 3`",
        Trial(Ours("async_noop", options=RETRIES), drain, 50_000),
        [PGQUEUER],
        must=times(2),
        aim=times(3),
    ),
    Scenario(
        "drain-default",
        "Drain, no-op, defaults (at most once)",
        DEFAULT,
        [PROCRASTINATE, Trial(DjangoOx(slots=4), drain, 1_500)],
        [Trial(DjangoTasksDb(), drain, 1_000), CELERY],
        must=times(2.5),
        aim=times(4),
        charted=True,
    ),
    Scenario(
        "drain-64",
        "Drain, no-op, at most once, `--concurrency 64`",
        Trial(Ours(slots=64), drain, 25_000),
        [Trial(PgQueuer(), drain, 12_000)],
        [PGQUEUER],
        must=times(2),
        aim=times(4),
        charted=True,
    ),
    Scenario(
        "orm",
        "Handler writes one row through the ORM, defaults",
        Trial(Ours("write"), drain, 2_500),
        WRITERS,
        [PGQUEUER_WRITER],
        must=times(2),
        aim=times(3),
        charted=True,
    ),
    Scenario(
        "orm-retries",
        "Handler writes one row through the ORM, `retries: 3`",
        Trial(Ours("write", options=RETRIES), drain, 5_000),
        WRITERS,
        [PGQUEUER_WRITER],
        must=times(2),
        aim=times(3),
    ),
    waiting("sync", "wait"),
    waiting(
        "async", "async_wait", [Trial(PgQueuer("async_wait", slots=100, batch=25), drain, 10_000)]
    ),
]
