"""Background jobs and periodic tasks for Django, on the PostgreSQL you already have."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from task_coordinator.processor.embedded import Processor
    from task_coordinator.scheduler import Scheduler, aschedule, every, schedule, schedule_many

__all__ = ["Processor", "Scheduler", "aschedule", "every", "schedule", "schedule_many"]


def __getattr__(name: str) -> object:
    # Django imports this package before models may be loaded, so the exports are lazy.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "processor.embedded" if name == "Processor" else "scheduler"
    export = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
    return export
