from task_coordinator.models.cluster import Lease, Limit, Overrun, Pause, RateUse
from task_coordinator.models.interval_lock import IntervalLock
from task_coordinator.models.job import Job
from task_coordinator.models.job_details import Attempt, Dependency
from task_coordinator.models.overview import Overview, Tally

__all__ = [
    "Attempt",
    "Dependency",
    "IntervalLock",
    "Job",
    "Lease",
    "Limit",
    "Overrun",
    "Overview",
    "Pause",
    "RateUse",
    "Tally",
]
