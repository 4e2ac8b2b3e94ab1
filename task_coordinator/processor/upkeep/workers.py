"""The workers of this processor, as its upkeep reaches them."""

import threading
from collections.abc import Mapping
from typing import NamedTuple

from task_coordinator.processor.runtime.shared_state import SharedState
from task_coordinator.processor.runtime.stop_policy import LeaseTimes
from task_coordinator.processor.runtime.waker import Waker


class WorkerHandle(NamedTuple):
    shared: SharedState
    waker: Waker


class Workers:
    def __init__(self) -> None:
        #: By worker number. It is replaced and never changed, as other threads read it unlocked.
        self._handles: Mapping[int, WorkerHandle] = {}
        self._lease = LeaseTimes()
        self._lock = threading.Lock()

    @property
    def states(self) -> list[SharedState]:
        return [handle.shared for handle in self._handles.values()]

    def add(self, number: int, handle: WorkerHandle) -> None:
        with self._lock:
            handle.shared.publish_lease(self._lease)
            self._handles = {**self._handles, number: handle}

    def remove(self, number: int) -> None:
        with self._lock:
            self._handles = {n: handle for n, handle in self._handles.items() if n != number}

    def publish_lease(self, lease: LeaseTimes) -> None:
        with self._lock:
            self._lease = lease
            for shared in self.states:
                shared.publish_lease(lease)

    def wake(self, topic: str) -> None:
        for handle in self._handles.values():
            handle.waker.wake(topic)
