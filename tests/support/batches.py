"""Makes every batched loop cross its boundary after a few rows."""

from task_coordinator.store import batching

SIZES = [name for name in vars(batching) if name.endswith("ROWS")]


def shrink(size, set_attribute=setattr):
    for name in SIZES:
        set_attribute(batching, name, min(size, getattr(batching, name)))
