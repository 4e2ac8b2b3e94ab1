import logging
from contextlib import suppress

from django.apps import AppConfig
from django.utils.translation import gettext_lazy as _


class TaskCoordinatorConfig(AppConfig):
    name = "task_coordinator"
    verbose_name = _("Task coordinator")
    default_auto_field = "django.db.models.BigAutoField"

    def import_models(self) -> None:
        """Gives the models the store, before any app's ready() can use them."""
        super().import_models()
        from task_coordinator.models import operations
        from task_coordinator.store.jobs import control
        from task_coordinator.store.schedules import editing

        operations.jobs, operations.schedules = control, editing

    def ready(self) -> None:
        from task_coordinator import checks  # noqa: F401
        from task_coordinator.config import queues
        from task_coordinator.values import masking

        logging.getLogger("task_coordinator").addFilter(masking.LogFilter())

        # The backend brings its own check and receiver. `checks` reports a missing framework.
        if queues.backends():
            with suppress(ImportError):
                from task_coordinator.backend.announcing import relay

                relay.switch(on=True)
