"""A processor's threads. They are daemons, so a stuck handler cannot keep a process alive."""

import threading
from collections.abc import Callable

_PREFIX = "coordinator "


def new_thread(role: str, target: Callable[..., object], *args: object) -> threading.Thread:
    return threading.Thread(target=target, args=args, name=_PREFIX + role, daemon=True)


def is_processor_thread() -> bool:
    return threading.current_thread().name.startswith(_PREFIX)
