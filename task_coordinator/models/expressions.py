"""The expressions that indexes are built on."""

from django.db.models import Case, CharField, F, Func, IntegerField, Value, When
from django.db.models.fields.json import KT
from django.db.models.functions import Coalesce, Left
from django.db.models.lookups import Exact

from task_coordinator.config.queues import PREFIX

LONGEST_TASK = 255


def rank() -> Func:
    """The priority, negated. With it an index ascends in every column, so a scan can resume."""
    return Func(F("priority"), template="(-%(expressions)s)", output_field=IntegerField())


def task_path() -> Case:
    """The task that a job runs. It is empty for the job of a handler."""
    path = Coalesce(Left(KT("params__task"), LONGEST_TASK), Value(""))
    is_task = Exact(Left("method", len(PREFIX)), PREFIX)
    return Case(When(is_task, then=path), default=Value(""), output_field=CharField())
