"""django-tasks-db, on persistent connections and without its log lines for each task."""

from .base import manage
from .django_tasks import TasksSystem


class DjangoTasksDb(TasksSystem):
    name = "django-tasks-db"
    package = "django_tasks_db"
    backend = "django_tasks_db.DatabaseBackend"
    table = "django_tasks_database_dbtaskresult"
    unfinished = "status IN ('READY', 'RUNNING')"
    succeeded = "status = 'SUCCESSFUL'"

    def commands(self):
        return [manage("db_worker", "--no-startup-delay", "--verbosity", 0)] * self.processes
