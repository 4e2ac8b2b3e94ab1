"""The handlers that JOB_HANDLERS names."""

from . import work


def noop(job):
    work.noop(job.params["n"])


async def async_noop(job):
    work.noop(job.params["n"])


def write(job):
    work.write(job.params["n"])


def wait(job):
    work.wait(job.params["n"])


async def async_wait(job):
    await work.async_wait(job.params["n"])


def fail(job):
    work.fail(job.params["n"])


def tick(job):
    """The runs of a schedule share their params, so they are told apart by id."""
    work.noop(job.pk)
