import os

from tests.support import batches

from .methods import HANDLERS, LEASE, SCHEDULES

batches.shrink(int(os.environ["TEST_BATCH_SIZE"]))

SECRET_KEY = "only-for-tests"
USE_TZ = True
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["task_coordinator", "tests.testapp"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": "postgres",
        "USER": "postgres",
        "HOST": "127.0.0.1",
        "PORT": os.environ["CHAOS_PORT"],
    }
}

TASK_COORDINATOR = {"LEASE": f"{LEASE}s", "POLL_INTERVAL": "250ms"}
JOB_HANDLERS = HANDLERS
JOB_SCHEDULES = {
    name: {"method": "tick", "interval": f"{every}ms", "params": {"ms": ms}, "catch_up": catch_up}
    for name, (every, ms, catch_up) in SCHEDULES.items()
}
