"""How a row of the table is declared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from .systems.base import System

HIGHER_IS_BETTER = {"jobs/s", "% used"}


@dataclass(frozen=True)
class Trial:
    """One call of `measure(system, jobs, **arguments)`. Equal trials of a family run once.

    It returns a number, or a dict of them from which each scenario picks its `figure`.
    """

    system: System
    measure: Callable
    jobs: int  # multiplied by --scale
    arguments: dict = field(default_factory=dict)
    label: str = field(default="", compare=False)
    once: bool = False  # too long to repeat

    @property
    def name(self):
        return self.label or self.system.label

    def called(self, label):
        return replace(self, label=label)


@dataclass(frozen=True)
class Target:
    text: str
    is_met: Callable  # of our figure, the best rival's, and how many times better ours is
    needs_rival: bool = False


def times(factor):
    text = f"{factor:g}x" if factor >= 1 else f"{factor:.0%}"
    return Target(text, lambda ours, rival, ratio: ratio >= factor, needs_rival=True)


def at_least(limit):
    return Target(f"≥ {limit:,g}", lambda ours, rival, ratio: ours >= limit)


def at_most(limit):
    return Target(f"≤ {limit:,g}", lambda ours, rival, ratio: ours <= limit)


def within(margin):
    """No more than `margin` above the rival."""
    return Target(f"≤ +{margin:g}", lambda ours, rival, ratio: ours <= rival + margin, True)


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    ours: Trial
    rivals: Sequence[Trial] = ()  # Targets are held against the best of these,
    references: Sequence[Trial] = ()  # and these are only shown.
    must: Target | None = None
    aim: Target | None = None
    unit: str = "jobs/s"
    figure: str | None = None
    charted: bool = False

    @property
    def trials(self):
        return [self.ours, *self.rivals, *self.references]

    @property
    def higher_is_better(self):
        return self.unit in HIGHER_IS_BETTER
