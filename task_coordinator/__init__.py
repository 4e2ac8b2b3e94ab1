"""Background jobs and periodic tasks for Django, on the PostgreSQL you already have."""

from importlib import import_module
from typing import TYPE_CHECKING

from django.apps import apps as _installed
from django.core.exceptions import ImproperlyConfigured

if TYPE_CHECKING:
    from task_coordinator.processor.embedded import Processor
    from task_coordinator.scheduler import Scheduler, aschedule, every, schedule, schedule_many

__all__ = ["Processor", "Scheduler", "aschedule", "every", "schedule", "schedule_many"]


def __getattr__(name: str) -> object:
    # Django imports this package before models may be loaded, so the exports are lazy.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _installed.apps_ready and not _installed.is_installed(__name__):
        raise ImproperlyConfigured(f'Add "{__name__}" to INSTALLED_APPS, and migrate.')
    module = "processor.embedded" if name == "Processor" else "scheduler"
    export = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
    return export
