import django.db.models.deletion
import django.utils.timezone
import task_coordinator.models.fields
import task_coordinator.values.payloads
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor


def tune_storage(apps: object, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """By default autovacuum waits until a fifth of a table is dead, however long its history."""
    if schema_editor.connection.vendor == "postgresql":
        schema_editor.execute(
            "ALTER TABLE task_coordinator_job SET ("
            "autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 10000,"
            " autovacuum_vacuum_insert_scale_factor = 0.05, autovacuum_analyze_scale_factor = 0.05,"
            " autovacuum_vacuum_cost_limit = 1000, vacuum_index_cleanup = on, vacuum_truncate = off)"
        )
        # Each job enters this index three times: when it is added, claimed and ended.
        schema_editor.execute("ALTER INDEX task_coordinator_job_pkey SET (fillfactor = 40)")


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Lease",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("host", models.CharField(max_length=255, verbose_name="host")),
                ("pid", models.IntegerField(verbose_name="process id")),
                ("process_started", models.FloatField()),
                ("methods", models.JSONField(default=list, verbose_name="methods")),
                ("schedules", models.JSONField(default=list, verbose_name="schedules")),
                ("slots", models.IntegerField(verbose_name="slots")),
                ("started_at", task_coordinator.models.fields.InstantField(verbose_name="started")),
                (
                    "heartbeat_at",
                    task_coordinator.models.fields.InstantField(verbose_name="last heartbeat"),
                ),
                ("expires_at", task_coordinator.models.fields.InstantField(verbose_name="expires")),
            ],
            options={
                "verbose_name": "processor",
                "verbose_name_plural": "processors",
                "default_permissions": ["view"],
            },
        ),
        migrations.CreateModel(
            name="Limit",
            fields=[
                ("method", models.CharField(max_length=255, primary_key=True, serialize=False)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Overrun",
            fields=[
                ("place", models.CharField(max_length=300, primary_key=True, serialize=False)),
                ("created_at", task_coordinator.models.fields.InstantField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Pause",
            fields=[
                ("method", models.CharField(max_length=255, primary_key=True, serialize=False)),
                ("created_at", task_coordinator.models.fields.InstantField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="IntervalLock",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200, unique=True, verbose_name="name")),
                ("method", models.CharField(blank=True, max_length=200, verbose_name="method")),
                (
                    "params",
                    task_coordinator.models.fields.PayloadField(
                        blank=True,
                        default=dict,
                        encoder=task_coordinator.values.payloads.PayloadEncoder,
                        verbose_name="params",
                    ),
                ),
                (
                    "interval",
                    task_coordinator.models.fields.DurationField(
                        blank=True, null=True, verbose_name="interval"
                    ),
                ),
                (
                    "offset",
                    task_coordinator.models.fields.DurationField(
                        blank=True, null=True, verbose_name="offset"
                    ),
                ),
                ("cron", models.CharField(blank=True, max_length=500, verbose_name="cron")),
                (
                    "timezone",
                    models.CharField(blank=True, max_length=100, verbose_name="time zone"),
                ),
                (
                    "catch_up",
                    models.CharField(
                        choices=[("latest", "latest"), ("none", "none"), ("all", "all")],
                        default="latest",
                        max_length=6,
                        verbose_name="catch up",
                    ),
                ),
                (
                    "timeout",
                    task_coordinator.models.fields.DurationField(
                        blank=True, null=True, verbose_name="timeout"
                    ),
                ),
                (
                    "priority",
                    models.SmallIntegerField(blank=True, null=True, verbose_name="priority"),
                ),
                ("declared_by", models.BigIntegerField(blank=True, editable=False, null=True)),
                (
                    "next_run_at",
                    task_coordinator.models.fields.InstantField(
                        default=django.utils.timezone.now, editable=False, verbose_name="next tick"
                    ),
                ),
                (
                    "paused",
                    models.BooleanField(default=False, editable=False, verbose_name="paused"),
                ),
                (
                    "skips_left",
                    models.IntegerField(default=0, editable=False, verbose_name="ticks to skip"),
                ),
                (
                    "skipped",
                    models.BigIntegerField(default=0, editable=False, verbose_name="skipped ticks"),
                ),
                ("last_backoff", models.IntegerField(default=0, editable=False)),
                (
                    "backed_off_at",
                    task_coordinator.models.fields.InstantField(
                        blank=True, editable=False, null=True
                    ),
                ),
                ("runs_kept", models.IntegerField(default=0, editable=False)),
            ],
            options={
                "verbose_name": "schedule",
                "verbose_name_plural": "schedules",
                "permissions": [
                    ("pause_intervallock", "Can pause and resume schedule"),
                    ("run_intervallock", "Can run schedule now"),
                ],
                "indexes": [
                    models.Index(
                        condition=models.Q(("paused", False)),
                        fields=["next_run_at"],
                        name="tc_schedule_due",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("method", models.CharField(max_length=255, verbose_name="method")),
                (
                    "params",
                    task_coordinator.models.fields.PayloadField(
                        blank=True,
                        default=dict,
                        encoder=task_coordinator.values.payloads.PayloadEncoder,
                        verbose_name="params",
                    ),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("scheduled", "Scheduled"),
                            ("blocked", "Blocked"),
                            ("ready", "Ready"),
                            ("running", "Running"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("timed-out", "Timed out"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="ready",
                        max_length=9,
                        verbose_name="status",
                    ),
                ),
                ("priority", models.SmallIntegerField(default=0, verbose_name="priority")),
                (
                    "run_at",
                    task_coordinator.models.fields.InstantField(
                        default=django.utils.timezone.now, verbose_name="due"
                    ),
                ),
                (
                    "created_at",
                    task_coordinator.models.fields.InstantField(
                        default=django.utils.timezone.now, verbose_name="created"
                    ),
                ),
                (
                    "started_at",
                    task_coordinator.models.fields.InstantField(
                        blank=True, null=True, verbose_name="started"
                    ),
                ),
                (
                    "finished_at",
                    task_coordinator.models.fields.InstantField(
                        blank=True, null=True, verbose_name="finished"
                    ),
                ),
                ("attempt", models.IntegerField(db_default=0, default=0, verbose_name="attempt")),
                (
                    "result",
                    task_coordinator.models.fields.PayloadField(
                        blank=True,
                        encoder=task_coordinator.values.payloads.PayloadEncoder,
                        null=True,
                        verbose_name="result",
                    ),
                ),
                (
                    "error",
                    models.TextField(blank=True, db_default="", default="", verbose_name="error"),
                ),
                (
                    "progress",
                    task_coordinator.models.fields.PayloadField(
                        blank=True,
                        encoder=task_coordinator.values.payloads.PayloadEncoder,
                        null=True,
                        verbose_name="progress",
                    ),
                ),
                (
                    "timeout",
                    task_coordinator.models.fields.DurationField(
                        blank=True, null=True, verbose_name="timeout"
                    ),
                ),
                ("retries", models.IntegerField(blank=True, null=True, verbose_name="retries")),
                (
                    "expires_at",
                    task_coordinator.models.fields.InstantField(
                        blank=True, null=True, verbose_name="expires"
                    ),
                ),
                (
                    "idempotency_key",
                    models.CharField(
                        blank=True, max_length=255, null=True, verbose_name="idempotency key"
                    ),
                ),
                (
                    "dedupe_key",
                    models.CharField(
                        blank=True, max_length=255, null=True, verbose_name="dedupe key"
                    ),
                ),
                (
                    "serial_key",
                    models.CharField(
                        blank=True, max_length=255, null=True, verbose_name="serial key"
                    ),
                ),
                (
                    "turn",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("asking", "Just joined the line"),
                            ("waiting", "In line"),
                            ("held", "Has the turn"),
                        ],
                        max_length=7,
                        null=True,
                        verbose_name="turn",
                    ),
                ),
                ("awaited", models.BooleanField(db_default=False, default=False)),
                ("cancel_requested", models.BooleanField(db_default=False, default=False)),
                ("claim", models.BigIntegerField(blank=True, null=True)),
                ("processor", models.BigIntegerField(blank=True, null=True)),
                ("worker", models.IntegerField(blank=True, null=True)),
                (
                    "tick",
                    task_coordinator.models.fields.InstantField(
                        blank=True, null=True, verbose_name="tick"
                    ),
                ),
                (
                    "interval_lock",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="runs",
                        to="task_coordinator.intervallock",
                        verbose_name="schedule",
                    ),
                ),
                (
                    "original",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="follow_ups",
                        to="task_coordinator.job",
                        verbose_name="original",
                    ),
                ),
            ],
            options={
                "verbose_name": "job",
                "verbose_name_plural": "jobs",
                "permissions": [
                    ("cancel_job", "Can cancel job"),
                    ("retry_job", "Can retry job"),
                    ("run_job", "Can run job now"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Dependency",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("needs_success", models.BooleanField()),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("check", "To be checked"),
                            ("waiting", "Waiting"),
                            ("met", "Met"),
                        ],
                        max_length=7,
                    ),
                ),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="parent_links",
                        to="task_coordinator.job",
                    ),
                ),
                (
                    "parent",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="dependant_links",
                        to="task_coordinator.job",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Attempt",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("number", models.IntegerField(verbose_name="attempt")),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("scheduled", "Scheduled"),
                            ("blocked", "Blocked"),
                            ("ready", "Ready"),
                            ("running", "Running"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("timed-out", "Timed out"),
                            ("cancelled", "Cancelled"),
                        ],
                        max_length=9,
                        verbose_name="status",
                    ),
                ),
                ("error", models.TextField(blank=True, verbose_name="error")),
                ("started_at", task_coordinator.models.fields.InstantField(verbose_name="started")),
                (
                    "finished_at",
                    task_coordinator.models.fields.InstantField(verbose_name="finished"),
                ),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="history",
                        to="task_coordinator.job",
                    ),
                ),
            ],
            options={
                "ordering": ["id"],
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Overview",
            fields=[],
            options={
                "verbose_name": "method",
                "verbose_name_plural": "overview",
                "permissions": [("pause_method", "Can pause and resume method")],
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("task_coordinator.pause",),
        ),
        migrations.CreateModel(
            name="RateUse",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("method", models.CharField(max_length=255)),
                ("claimed_at", task_coordinator.models.fields.InstantField()),
                ("size", models.IntegerField()),
                ("last", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["method", "claimed_at", "last"], name="tc_rate_use")
                ],
            },
        ),
        migrations.CreateModel(
            name="Tally",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("span", models.IntegerField()),
                ("start", task_coordinator.models.fields.InstantField()),
                ("method", models.CharField(max_length=255)),
                ("status", models.CharField(max_length=9)),
                ("jobs", models.BigIntegerField()),
                ("counted_until", task_coordinator.models.fields.InstantField()),
            ],
            options={
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(
                        fields=("span", "start", "method", "status"), name="tc_tally"
                    )
                ],
            },
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                models.F("method"),
                models.Func(
                    models.F("priority"),
                    output_field=models.IntegerField(),
                    template="(-%(expressions)s)",
                ),
                models.F("run_at"),
                models.F("id"),
                condition=models.Q(("status", "ready")),
                name="tc_job_ready",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("status", "ready"), _negated=True),
                fields=["status", "method", "finished_at"],
                name="tc_job_status",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("status", "scheduled")), fields=["run_at"], name="tc_job_due"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(
                    ("expires_at__isnull", False), ("status__in", ("scheduled", "blocked", "ready"))
                ),
                fields=["expires_at"],
                name="tc_job_expiry",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("serial_key__isnull", False)),
                fields=["serial_key", "finished_at", "run_at", "id"],
                name="tc_job_line",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(
                    ("turn", "asking"),
                    models.Q(
                        ("finished_at__isnull", False),
                        models.Q(("turn", "held"), ("awaited", True), _connector="OR"),
                    ),
                    _connector="OR",
                ),
                fields=["id"],
                name="tc_job_review",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("original__isnull", False)),
                fields=["original"],
                name="tc_job_original",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.UniqueConstraint(
                condition=models.Q(("idempotency_key__isnull", False)),
                fields=("idempotency_key", "method"),
                name="tc_job_idempotency_key",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.UniqueConstraint(
                condition=models.Q(("dedupe_key__isnull", False)),
                fields=("dedupe_key", "method"),
                name="tc_job_dedupe_key",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.UniqueConstraint(
                condition=models.Q(("turn", "held")), fields=("serial_key",), name="tc_job_one_turn"
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.UniqueConstraint(
                condition=models.Q(("interval_lock__isnull", False)),
                fields=("interval_lock", "tick"),
                name="tc_job_one_per_tick",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.UniqueConstraint(
                condition=models.Q(("finished_at", None), ("interval_lock__isnull", False)),
                fields=("interval_lock",),
                name="tc_job_one_unfinished_run",
            ),
        ),
        migrations.AddIndex(
            model_name="dependency",
            index=models.Index(fields=["job", "state"], name="tc_dependency_job"),
        ),
        migrations.AddIndex(
            model_name="dependency",
            index=models.Index(fields=["parent", "state"], name="tc_dependency_parent"),
        ),
        migrations.AddIndex(
            model_name="dependency",
            index=models.Index(
                condition=models.Q(("state", "check")), fields=["id"], name="tc_dependency_check"
            ),
        ),
        migrations.RunPython(tune_storage, migrations.RunPython.noop, hints={"model_name": "job"}),
    ]
