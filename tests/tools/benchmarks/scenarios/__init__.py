"""The families of scenarios. A family is a module with a list of `SCENARIOS`, named here."""

from importlib import import_module

NAMES = [
    "drains",
    "adding",
    "latency",
    "tasks",
    "control",
    "schedules",
    "untidy",
    "resources",
    "wide",
    "admin",
]
FAMILIES = {name: import_module(f"{__name__}.{name}").SCENARIOS for name in NAMES}
