import pytest
from django.db import DatabaseError, connection, transaction

from task_coordinator.store import wakeups

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]
REFUSED_TOPIC = "x" * 9000


def test_failed_wake_up_after_the_commit_is_only_logged(caplog):
    caplog.set_level("DEBUG", "task_coordinator")
    connection.ensure_connection()

    wakeups.send("default", REFUSED_TOPIC)

    assert "Could not send a wake-up" in caplog.text


def test_failed_wake_up_is_raised_if_it_has_aborted_the_callers_transaction():
    transaction.set_autocommit(False)
    try:
        with pytest.raises(DatabaseError, match="too long"):
            wakeups.send("default", REFUSED_TOPIC)
    finally:
        transaction.rollback()
        transaction.set_autocommit(True)
