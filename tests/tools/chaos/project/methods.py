"""The site's methods and schedules. The checker reads here what each was promised."""

LEASE = 2
BACKOFF_MS = 100
SNOOZE_MS = 200
#: No more than this many claims of "rated" in a second.
RATE = 8


def _path(name):
    return f"tests.tools.chaos.project.handlers.{name}"


def _method(handle="work", **options):
    shared = {"timeout": "20s", "backoff": f"{BACKOFF_MS}ms", "retries": 0}
    return {"handle": _path(handle), **shared, **options}


_ALERT = {"handle_timeout": _path("quick")}

HANDLERS = {
    "quick": _method("quick", retries=3),
    "plain": _method(**_ALERT),
    "long": _method(**_ALERT),
    "idempotent": _method("quick"),
    "retryable": _method(retries=2, **_ALERT),
    "async": _method("async_work", retries=2),
    "hasty": _method(retries=1, timeout="300ms", **_ALERT),
    "atomic": _method("write", atomic=True, retries=2),
    "serial": _method(retries=2),
    "serial-plain": _method(**_ALERT),
    "limited": _method(retries=1, concurrency=2),
    "rated": _method("quick", retries=1, rate_limit=f"{RATE}/s"),
    "dependant": _method("quick", retries=1),
    "tick": _method(),
}

#: The interval, the longest run (both in ms), and `catch_up`.
SCHEDULES = {
    "often": (250, 50, "latest"),
    "crowded": (500, 900, "none"),
    "complete": (500, 100, "all"),
    # Longer than a lease, so that a run which is cut off may go on until its next tick.
    "seldom": (3000, 4500, "latest"),
}


def options_of(method):
    """A follow-up, such as "plain:timeout", has no options."""
    return HANDLERS.get(method, {"retries": 0})
