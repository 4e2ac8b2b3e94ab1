"""Tells a process of this host from a later one that has the same pid."""

import psutil


def start_time(pid: int) -> float:
    """In seconds from the host's boot, so that setting the clock does not change it."""
    return psutil.Process(pid).create_time() - psutil.boot_time()


def is_running(pid: int, started: float) -> bool:
    try:
        is_same = abs(start_time(pid) - started) < 2
        return is_same and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
