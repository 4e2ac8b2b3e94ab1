import pytest

from task_coordinator.config.queues import BACKEND


@pytest.fixture(autouse=True)
def _tasks_alone(settings):
    del settings.JOB_HANDLERS
    settings.TASKS = tasks_setting()


def tasks_setting(names=("default", "mail"), **options):
    return {"default": {"BACKEND": BACKEND, "QUEUES": names, "OPTIONS": options}}
