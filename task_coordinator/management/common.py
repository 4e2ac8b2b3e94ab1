"""What the commands share."""

from contextlib import closing

from django.core.management.base import CommandError, CommandParser
from django.db import Error, connections
from django.db.migrations.executor import MigrationExecutor

from task_coordinator.checks import database_mistakes
from task_coordinator.db import own_database
from task_coordinator.exceptions import InvalidValue
from task_coordinator.scheduler import Scheduler


def add_database_argument(parser: CommandParser) -> None:
    parser.add_argument(
        "--database",
        metavar="ALIAS",
        help="The database that holds the jobs. Default: the one that routers write them to.",
    )


def usable_database(alias: str | None) -> str:
    """The alias to use, once it is known to be reachable and migrated."""
    try:
        using = Scheduler(alias).database
    except InvalidValue as error:
        raise CommandError(str(error).replace("using", "--database", 1)) from None
    for mistake in database_mistakes(using):
        raise CommandError(mistake)
    connection = connections[using]
    try:
        if connection.connection is None:
            # Try a connection of our own first. Django's would wait for minutes, and its pool
            # would hide the cause.
            with closing(own_database(using, "probe").connection) as probe:
                probe.ensure_connection()
        executor = MigrationExecutor(connection)
        is_behind = executor.migration_plan(executor.loader.graph.leaf_nodes("task_coordinator"))
    except Error as error:
        cause = str(error).strip().splitlines()[0]
        raise CommandError(
            f'Cannot reach the database "{using}". Start it, or correct DATABASES. ({cause})'
        ) from None
    if is_behind:
        option = "" if using == "default" else f" --database {using}"
        raise CommandError(
            f'The database "{using}" lacks this app\'s migrations. Run: manage.py migrate{option}'
        )
    if not connection.in_atomic_block:
        connection.close()
    return using
