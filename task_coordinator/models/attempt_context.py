from collections.abc import Callable
from typing import Any


class AttemptContext:
    """What a handler's job can ask of, and tell, the worker that runs it."""

    def __init__(self, is_stopping: Callable[[], bool], on_progress: Callable[[], None]) -> None:
        self.is_stopping = is_stopping
        self.on_progress = on_progress
        #: Progress that is not saved yet, by job id and claim token.
        self.progress: dict[tuple[int, int], dict[str, Any]] = {}
