from datetime import timedelta

import pytest

from task_coordinator.store.cluster import leases


@pytest.mark.parametrize(
    "is_live",
    [pytest.param(True, marks=pytest.mark.sqlite), pytest.param(False, marks=pytest.mark.postgres)],
)
def test_lease_past_its_time_lasts_as_long_as_its_process_on_sqlite_alone(db, is_live):
    leases.renew("default", leases.Profile(["echo"], [], 1), timedelta(minutes=-1))

    assert leases.live("default").exists() is is_live
    assert leases.any_ended("default") is not is_live
