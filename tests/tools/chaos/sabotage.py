"""Ways to break a run's own copy of the package, to show that the checker objects."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Sabotage:
    #: The file, a pattern that must match in it, and what to put in its place.
    edits: list[tuple[str, str, str]]
    statements: tuple[str, ...] = ()

    def edit(self, package):
        for name, pattern, replacement in self.edits:
            path = package / name
            source, count = re.subn(pattern, replacement, path.read_text())
            if not count:
                raise LookupError(f"{name} no longer has {pattern!r}. Update {__name__}.")
            path.write_text(source)


def _slow_commits(table, condition):
    """Harmless while the lock is there. Without it, this makes a rare race a common one."""
    return f"""CREATE FUNCTION chaos_linger() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN PERFORM pg_sleep(0.02); RETURN NULL; END';
        CREATE TRIGGER chaos_linger AFTER UPDATE ON task_coordinator_{table}
            FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION chaos_linger()"""


_ROW_LOCK = "FOR NO KEY UPDATE SKIP LOCKED"

SABOTAGES = {
    # Any attempt may record an outcome, whoever holds the claim.
    "fencing": Sabotage(
        [
            (
                "store/transitions.py",
                r'Transition\(\[Status.RUNNING\], changes, "claim [^"]*"\)',
                "Transition(Status.values, changes)",
            ),
            ("store/attempts/recording.py", r" or row\.claim != claim\.token", ""),
            ("store/attempts/recording.py", r"row\.status != Status.RUNNING", "False"),
        ]
    ),
    "claim-lock": Sabotage(
        [("store/attempts/claim.sql", _ROW_LOCK, "")],
        (_slow_commits("job", "NEW.status = 'running' AND NEW.method = 'plain'"),),
    ),
    "tick-uniqueness": Sabotage(
        [("store/schedules/ticks.py", _ROW_LOCK, "")],
        (
            "DROP INDEX tc_job_one_per_tick",
            "DROP INDEX tc_job_one_unfinished_run",
            _slow_commits("intervallock", "true"),
        ),
    ),
}
