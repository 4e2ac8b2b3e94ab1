"""django-ox, on persistent connections and without its log line for each task."""

from .base import manage
from .django_tasks import TasksSystem


class DjangoOx(TasksSystem):
    name = "django-ox"
    package = "django_ox"
    backend = "django_ox.backend.OxBackend"
    table = "django_ox_oxtask"
    unfinished = "status IN ('READY', 'RUNNING')"
    succeeded = "status = 'SUCCESSFUL'"

    def commands(self):
        # Naming the queue lets it use the tighter of its two indexes.
        options = ["--queues", "default", "--concurrency", self.slots, "--verbosity", 0]
        return [manage("ox_worker", *options)] * self.processes

    def add_many(self, many):
        from django_ox.bulk import enqueue_many

        enqueue_many(self.task, [((), params) for params in many])
