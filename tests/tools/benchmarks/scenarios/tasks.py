"""Django's Tasks framework on each backend."""

from ..measures import add_each, drain
from ..scenario import Scenario, Trial, times
from ..systems.coordinator import OursTasks
from ..systems.django_ox import DjangoOx
from ..systems.django_tasks_db import DjangoTasksDb

SCENARIOS = [
    Scenario(
        "task-drain",
        "Drain, no-op `@task`",
        Trial(OursTasks(), drain, 4_000),
        [Trial(DjangoOx(slots=4), drain, 1_500), Trial(DjangoTasksDb(), drain, 1_000)],
        must=times(2.5),
        charted=True,
    ),
    Scenario(
        "task-enqueue",
        "`enqueue()`, one commit each",
        Trial(OursTasks(), add_each, 2_000),
        [Trial(DjangoOx(), add_each, 1_500), Trial(DjangoTasksDb(), add_each, 1_500)],
        must=times(1),
    ),
]
