"""A worker's life, as its supervisor reads it."""

from enum import IntEnum
from typing import NamedTuple


class Phase(IntEnum):
    """Only the worker's watch thread writes it."""

    STARTING = 0
    SERVING = 1
    #: It starts no more jobs, and finishes those that it has.
    DRAINING = 2
    #: It holds nothing, and is about to exit.
    DONE = 3
    #: One of its own threads has died of a fault in this app.
    CRASHED = 4


class Facts(NamedTuple):
    has_crashed: bool
    is_told_to_drain: bool
    #: Its dispatcher has recorded everything, and claims no more.
    has_drained: bool
    #: It holds a job, or has sent a claim whose reply it has not seen.
    is_busy: bool
    is_database_away: bool


def phase_of(facts: Facts) -> Phase:
    if facts.has_crashed:
        return Phase.CRASHED
    if facts.has_drained:
        return Phase.DONE
    if not facts.is_told_to_drain:
        return Phase.SERVING
    # With nothing to record, a stop need not wait for the database to come back.
    return Phase.DONE if facts.is_database_away and not facts.is_busy else Phase.DRAINING
