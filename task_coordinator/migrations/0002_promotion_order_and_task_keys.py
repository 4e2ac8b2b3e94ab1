from django.db import migrations, models
from django.db.models import Case, F, Q, Value, When
from django.db.models.fields.json import KT
from django.db.models.functions import Coalesce, Left
from django.db.models.lookups import Exact

from task_coordinator.migrations import _online

RANK = models.Func(F("priority"), output_field=models.IntegerField(), template="(-%(expressions)s)")
TASK = Case(
    When(
        Exact(Left("method", 6), "tasks."), then=Coalesce(Left(KT("params__task"), 255), Value(""))
    ),
    default=Value(""),
    output_field=models.CharField(),
)


class Migration(_online.Migration):
    dependencies = [("task_coordinator", "0001_initial")]

    operations = [
        _online.AddField(
            "attempt",
            "exception",
            models.CharField(blank=True, db_default="", default="", max_length=500),
        ),
        _online.AddField(
            "dependency", "method", models.CharField(db_default="", default="", max_length=255)
        ),
        _online.AddField(
            "dependency", "priority", models.SmallIntegerField(db_default=0, default=0)
        ),
        _online.AddField(
            "job",
            "dedupe_unique",
            models.BooleanField(db_default=True, default=True, editable=False, null=True),
        ),
        _online.AddField(
            "lease",
            "faults",
            models.JSONField(db_default=Value([], models.JSONField()), default=list),
        ),
        migrations.AlterField(
            "dependency",
            "state",
            models.CharField(
                choices=[
                    ("check", "To be checked"),
                    ("waiting", "Waiting"),
                    ("met", "Met"),
                    ("dropped", "Unmet, and its job was cancelled"),
                ],
                max_length=7,
            ),
        ),
        _online.AddIndex(
            "dependency",
            models.Index(
                *(F("method"), RANK, F("job"), F("id")),
                name="tc_dependency_check_order",
                condition=Q(state="check"),
            ),
        ),
        _online.AddIndex(
            "dependency",
            models.Index(
                *(F("parent"), F("method"), RANK, F("job"), F("id")),
                name="tc_dependency_release_order",
                condition=Q(state="waiting"),
            ),
        ),
        _online.AddIndex(
            "job",
            models.Index(
                *(F("status"), F("method"), RANK, F("run_at"), F("id")),
                name="tc_job_promotion",
                condition=Q(turn="asking")
                | Q(finished_at__isnull=False) & (Q(turn="held") | Q(awaited=True))
                | Q(status="scheduled"),
            ),
        ),
        _online.AddUniqueIndex(
            "job",
            models.UniqueConstraint(
                *(F("idempotency_key"), F("method"), TASK),
                name="tc_job_idempotency",
                condition=Q(idempotency_key__isnull=False),
            ),
        ),
        _online.AddUniqueIndex(
            "job",
            models.UniqueConstraint(
                *(F("dedupe_key"), F("method"), TASK, F("dedupe_unique")),
                name="tc_job_dedupe",
                condition=Q(dedupe_key__isnull=False),
            ),
        ),
    ]
