"""The fixtures of the test rig, which tests/support/__init__.py describes."""

import hypothesis
import pytest
from django.core.management.commands import flush
from django.db import connections

from tests.support import batches
from tests.support.ledger import ENVIRONMENT_VARIABLE, Ledger
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy
from tests.support.sites import Site

collect_ignore = ["tools/benchmarks"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


class DjangoPostgres(Postgres):
    """Lets the test's own connections outlive a restart."""

    def start(self):
        super().start()
        for connection in connections.all(initialized_only=True):
            if connection.connection is not None and not connection.is_usable():
                connection.close()


@pytest.fixture(scope="session")
def postgres_server():
    with DjangoPostgres() as server:
        yield server


@pytest.fixture(scope="session")
def django_db_modify_db_settings(request, tmp_path_factory):
    for connection in connections.all():
        if connection.vendor == "postgresql":
            connection.settings_dict["PORT"] = request.getfixturevalue("postgres_server").port
        else:
            path = tmp_path_factory.mktemp("database") / "db.sqlite3"
            connection.settings_dict["TEST"]["NAME"] = str(path)
    yield
    connections.close_all()


@pytest.fixture(scope="session", autouse=True)
def _keep_permissions_between_tests():
    """Django's flush would take 50 ms to add them again, after each transactional test."""

    def sql_flush(style, connection, **options):
        tables = set(connection.introspection.django_table_names(only_existing=True))
        tables -= {"auth_permission", "django_content_type"}
        return connection.ops.sql_flush(style, tables, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flush, "sql_flush", sql_flush)
        patch.setattr(flush, "emit_post_migrate_signal", lambda *args, **kwargs: None)
        yield


@pytest.fixture(scope="session")
def django_db_keepdb():
    """The databases go with their server or directory, so dropping them would be wasted time."""
    return True


@pytest.fixture
def postgres(transactional_db, postgres_server):
    yield postgres_server
    postgres_server.start()


@pytest.fixture
def proxy(postgres):
    with Proxy(postgres) as proxy:
        yield proxy


@pytest.fixture
def pgbouncer(postgres):
    with PgBouncer(postgres) as pgbouncer:
        yield pgbouncer


@pytest.fixture
def small_batches(monkeypatch):
    """Every batch of this process holds this many rows."""
    batches.shrink(3, monkeypatch.setattr)
    return 3


@pytest.fixture
def ledger(tmp_path_factory, monkeypatch):
    ledger = Ledger(tmp_path_factory.mktemp("ledger") / "ledger")
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, str(ledger.path))
    return ledger


@pytest.fixture
def site(transactional_db, ledger, settings, tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site"), settings) as site:
        yield site
