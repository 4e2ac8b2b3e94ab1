"""The tasks that every django.tasks backend runs."""

import django

from . import work

if django.VERSION >= (6, 0):
    from django.tasks import task
else:
    from django_tasks import task


@task
def noop(n):
    work.noop(n)


@task
async def async_noop(n):
    work.noop(n)


@task
def write(n):
    work.write(n)
