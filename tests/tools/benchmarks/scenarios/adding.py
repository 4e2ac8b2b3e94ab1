"""How fast one process adds jobs."""

from ..measures import add_each, add_many
from ..scenario import Scenario, Trial, times
from ..systems.bare import BareInsert
from ..systems.celery import Celery
from ..systems.coordinator import Ours
from ..systems.django_ox import DjangoOx
from ..systems.pgqueuer import PgQueuer
from ..systems.procrastinate import Procrastinate

SCHEDULE = Trial(Ours(), add_each, 3_000)
SCHEDULE_MANY = Trial(Ours(), add_many, 100_000, {"batch": 5_000})
PGQUEUER = Trial(PgQueuer(), add_each, 3_000, label="pgqueuer")

SCENARIOS = [
    Scenario(
        "schedule",
        "`schedule()`, one commit each",
        SCHEDULE,
        [PGQUEUER, Trial(Procrastinate(), add_each, 2_000)],
        [Trial(Celery(), add_each, 2_000)],
        must=times(1.3),
        charted=True,
    ),
    Scenario(
        "schedule-floor",
        "`schedule()`, beside the least that PostgreSQL can do",
        SCHEDULE,
        [Trial(BareInsert(), add_each, 3_000)],
        aim=times(1),
    ),
    Scenario(
        "schedule-many",
        "`schedule_many()`, 5,000 to a call",
        SCHEDULE_MANY,
        [
            # Each peer adds as many to a call as suits it best.
            Trial(PgQueuer(), add_many, 60_000, {"batch": 5_000}, "pgqueuer"),
            Trial(Procrastinate(), add_many, 15_000, {"batch": 500}),
            Trial(DjangoOx(), add_many, 10_000),
        ],
        must=times(2),
        aim=times(3),
        charted=True,
    ),
]
