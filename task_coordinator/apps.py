from django.apps import AppConfig
from django.utils.translation import gettext_lazy as _


class TaskCoordinatorConfig(AppConfig):
    name = "task_coordinator"
    verbose_name = _("Task coordinator")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from task_coordinator import checks  # noqa: F401
