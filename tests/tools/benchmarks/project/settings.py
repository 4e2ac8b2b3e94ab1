"""The site under test. Each trial writes its database and its system's settings to a file."""

import json
import os
from pathlib import Path

SECRET_KEY = "benchmarks"
USE_TZ = True
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

globals().update(json.loads(Path(os.environ["BENCH_TRIAL"], "settings.json").read_text()))
