"""Makes every batched loop cross its boundary after a few rows."""

from task_coordinator.db import batching


def shrink(size, set_attribute=setattr):
    for name in [name for name in vars(batching) if name.endswith("ROWS")]:
        # A slice of the tallies is a span of time, in which a worker ends hundreds of jobs.
        rows = 1000 * size if name == "TALLIED_ROWS" else size
        set_attribute(batching, name, min(rows, getattr(batching, name)))
