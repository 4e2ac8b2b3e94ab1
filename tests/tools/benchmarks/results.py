"""The saved figures. A run replaces only those that it measured."""

import json
import os
import platform
import re
import statistics
from importlib import metadata
from pathlib import Path

from tests.support.servers import ROOT

DIRECTORY = ROOT / ".cache" / "benchmarks"
PACKAGES = ["Django", "pgqueuer", "procrastinate", "django-ox", "django-tasks-db", "celery"]


class Results:
    def __init__(self, scale):
        # Figures of different sizes cannot be compared, so each scale has its own file.
        self.path = DIRECTORY / ("results.json" if scale == 1 else f"results-{scale:g}.json")
        saved = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.machine = saved.get("machine", "")
        self.scenarios = saved.get("scenarios", {})

    def record(self, scenario, trial, **entry):
        self.scenarios.setdefault(scenario.name, {})[trial.name] = entry

    def entry(self, scenario, trial):
        return self.scenarios.get(scenario.name, {}).get(trial.name, {})

    def median(self, scenario, trial):
        entry = self.entry(scenario, trial)
        return statistics.median(entry["samples"]) if entry and not entry["error"] else None

    def save(self):
        saved = {"machine": self.machine, "scenarios": self.scenarios}
        self.path.write_text(json.dumps(saved, indent=1))


def describe_machine(postgres):
    with postgres.connect() as connection:
        version = connection.execute("SHOW server_version").fetchone()[0].split()[0]
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    return ", ".join(
        [
            f"{os.cpu_count()} cores ({model[1] if model else platform.machine()})",
            f"PostgreSQL {version}",
            f"Python {platform.python_version()}",
            *(
                f"{name} {installed[name.lower()]}"
                for name in PACKAGES
                if name.lower() in installed
            ),
        ]
    )
