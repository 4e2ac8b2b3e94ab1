"""Makes every batched loop cross its boundary after a few rows."""

import os

ENVIRONMENT_VARIABLE = "TEST_BATCH_SIZE"


def shrink(size, set_attribute=setattr):
    from task_coordinator.db import batching

    for name in [name for name in vars(batching) if name.endswith("ROWS")]:
        # A slice of the tallies is a span of time, in which a worker ends hundreds of jobs.
        rows = 1000 * size if name == "TALLIED_ROWS" else size
        set_attribute(batching, name, min(rows, getattr(batching, name)))


def shrink_as_the_environment_says():
    """Called from a site's settings, so that every one of its processes does it."""
    if size := os.environ.get(ENVIRONMENT_VARIABLE):
        shrink(int(size))
