"""What the ORM can do with a role's rights, the app can."""

import pytest
from django.db import connection

from task_coordinator import schedule_many
from task_coordinator.models import Job
from tests.test_django_setups import use_every_feature

pytestmark = pytest.mark.postgres

TABLES = ["job", "attempt", "dependency", "intervallock"]


@pytest.fixture(params=["no rights on sequences", "row-level security"])
def role(request, site, postgres, monkeypatch):
    name = connection.settings_dict["NAME"]
    with postgres.connect(name) as owner:
        owner.execute("CREATE ROLE app LOGIN")
        owner.execute("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO app")
        secured = TABLES if request.param == "row-level security" else []
        if secured:
            owner.execute("GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO app")
        for table in (f"task_coordinator_{table}" for table in secured):
            owner.execute(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY")
            owner.execute(f"CREATE POLICY everything ON {table} TO app USING (id > 0)")
        connection.close()
        with monkeypatch.context() as patch:
            patch.setitem(connection.settings_dict, "USER", "app")
            yield
            site.close()
            connection.close()
        owner.execute("DROP OWNED BY app; DROP ROLE app")
        for table in secured:
            owner.execute(f"ALTER TABLE task_coordinator_{table} DISABLE ROW LEVEL SECURITY")


def test_every_feature_works(site, role):
    use_every_feature(site)
    assert site.manage("jobstatus").returncode == 0


@pytest.mark.parametrize("key", ["idempotency_key", "dedupe_key"])
def test_keyed_jobs_get_their_ids_in_the_order_of_their_params(role, key):
    params = [{"n": n if n % 5 else None} for n in reversed(range(50))]
    schedule_many("echo", params[1::7], **{key: lambda params: params["n"]})
    known = set(Job.objects.values_list("id", flat=True))

    jobs = schedule_many("echo", params, **{key: lambda params: params["n"]})

    assert [Job.objects.get(pk=job.pk).params for job in jobs] == params
    new = [job.pk for job in jobs if job.pk not in known]
    assert new == sorted(new) and len(new) == 44
