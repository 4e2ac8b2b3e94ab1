"""Apart from 0002, so that repeating that one never leaves the keys without a unique index."""

from django.db import migrations

from task_coordinator.migrations import _online


class Migration(_online.Migration):
    dependencies = [("task_coordinator", "0002_promotion_order_and_task_keys")]

    operations = [
        _online.RemoveUniqueIndex("job", "tc_job_idempotency_key"),
        _online.RemoveUniqueIndex("job", "tc_job_dedupe_key"),
    ]
