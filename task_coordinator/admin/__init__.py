"""The admin. Importing it, as django.contrib.admin does, registers it with the default site."""

from django.contrib import admin

from task_coordinator.admin.jobs import JobAdmin
from task_coordinator.admin.overview import OverviewAdmin
from task_coordinator.admin.processors import ProcessorAdmin
from task_coordinator.admin.schedules import ScheduleAdmin
from task_coordinator.models import IntervalLock, Job, Lease, Overview

__all__ = ["JobAdmin", "OverviewAdmin", "ProcessorAdmin", "ScheduleAdmin", "register"]


def register(site: admin.AdminSite) -> None:
    site.register(Overview, OverviewAdmin)
    site.register(Job, JobAdmin)
    site.register(IntervalLock, ScheduleAdmin)
    site.register(Lease, ProcessorAdmin)


register(admin.site)
