from collections import Counter
from dataclasses import dataclass, field

SHOWN = 5


@dataclass
class Finding:
    """What one check looked at, and what it objects to."""

    promise: str
    counts: Counter = field(default_factory=Counter)
    objections: list[str] = field(default_factory=list)
    _needed: set[str] = field(default_factory=set)

    def examined(self, count, what):
        """Counts cases without which the check would have proved nothing."""
        self._needed.add(what)
        self.met(count, what)

    def met(self, count, what):
        """Counts cases that only some runs have, such as the contract's exceptions."""
        self.counts[what] += count

    def require(self, condition, *words):
        """The words are put together only if they are needed: most checks run for every job."""
        if not condition:
            self.objections.append(" ".join(map(str, words)))

    @property
    def untested(self):
        return sorted(what for what in self._needed if not self.counts[what])

    @property
    def verdict(self):
        return "BROKEN" if self.objections else "UNTESTED" if self.untested else "held"

    def __str__(self):
        lines = [f"{count:>12,} {what}" for what, count in self.counts.items()]
        lines += [
            f"    ! no {what}: the run needs more time or other faults" for what in self.untested
        ]
        lines += [f"    ! {objection}" for objection in self.objections[:SHOWN]]
        if len(self.objections) > SHOWN:
            lines.append(f"    ! and {len(self.objections) - SHOWN:,} more")
        return "\n".join([f"{self.promise}: {self.verdict}", *lines])


def peak(spans):
    """The most of the (start, end) spans that are open at once, and when."""
    edges = [edge for start, end in spans for edge in [(start, 1), (max(end, start + 1), -1)]]
    most, when, level = 0, None, 0
    for at, step in sorted(edges):
        level += step
        if level > most:
            most, when = level, at
    return most, when
