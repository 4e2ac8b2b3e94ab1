"""How soon an idle processor starts a job."""

from ..measures import lateness, pickup
from ..scenario import Scenario, Trial, at_most, times
from ..systems.celery import Celery
from ..systems.coordinator import Ours
from ..systems.pgqueuer import PgQueuer
from ..systems.procrastinate import Procrastinate

SCENARIOS = [
    Scenario(
        "pickup",
        "From `schedule()` to the start, when idle, median",
        Trial(Ours(), pickup, 40),
        [Trial(PgQueuer(), pickup, 40, label="pgqueuer"), Trial(Procrastinate(), pickup, 40)],
        [Trial(Celery(), pickup, 40)],
        must=times(1),
        aim=at_most(2.4),
        unit="ms",
        charted=True,
    ),
    Scenario(
        "lateness",
        "Lateness of a delayed job, p95",
        Trial(Ours(), lateness, 60),
        [Trial(PgQueuer(), lateness, 60, label="pgqueuer")],
        [Trial(Celery(), lateness, 60)],
        must=times(8),
        aim=at_most(5),
        unit="ms",
        charted=True,
    ),
]
