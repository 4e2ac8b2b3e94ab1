"""While a method is paused, no processor claims its jobs."""

from task_coordinator.db import database
from task_coordinator.models import Pause
from task_coordinator.store import wakeups


def pause(using: str, method: str) -> None:
    row = Pause(method=method, created_at=database(using).now())
    Pause.objects.using(using).bulk_create([row], ignore_conflicts=True)


def resume(using: str, method: str) -> bool:
    """Tells whether it was paused."""
    deleted, _ = Pause.objects.using(using).filter(method=method).delete()
    if deleted:
        wakeups.send(using, method)
    return bool(deleted)
