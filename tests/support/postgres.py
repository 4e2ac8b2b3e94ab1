"""A throwaway PostgreSQL. `python -m tests.support.postgres` runs one until interrupted.

POSTGRES_VERSION picks a major version, or "newest" for conda-forge's latest. Without it the newest
installed server that Django supports is used, or else conda-forge's.
"""

import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import django
from psycopg import sql

from .servers import Server, from_conda_forge, is_reachable, unprivileged

OLDEST = 15 if django.VERSION >= (6, 1) else 14
INSTALLED = [
    "usr/lib/postgresql/*/bin/postgres",
    "usr/pgsql-*/bin/postgres",
    "opt/homebrew/opt/postgresql*/bin/postgres",
]
# synchronous_commit stays on, so a crash of the server, unlike one of its host, loses no commit.
QUICK = {"fsync": "off", "full_page_writes": "off", "max_connections": 300}


def installed_versions():
    """The directory of programs of each installed major version."""
    programs = [path for pattern in INSTALLED for path in Path("/").glob(pattern)]
    if on_path := shutil.which("postgres"):
        programs.append(Path(on_path).resolve())
    found = {}
    for program in programs:
        if program.with_name("initdb").exists() and is_reachable(program):
            banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
            if major := re.search(r"\) (\d+)", banner):
                found.setdefault(int(major[1]), program.parent)
    return found


@functools.cache
def find_programs(version=""):
    """The directory that holds `postgres`, `initdb` and `psql`, installing them if need be."""
    version = version.strip().lower()
    if version not in ("", "newest") and not version.isdecimal():
        raise ValueError(f'POSTGRES_VERSION is {version!r}. Write "newest", or a number like 17.')
    installed = installed_versions()
    if version.isdecimal():
        return installed.get(int(version)) or from_conda_forge(
            f"postgresql {version}.*", f"postgresql-{version}"
        )
    if not version and max(installed, default=0) >= OLDEST:
        return installed[max(installed)]
    return from_conda_forge(f"postgresql >={OLDEST}", "postgresql-newest")


class Postgres(Server):
    """An empty UTF-8 cluster. `fsync=True` keeps PostgreSQL's own defaults, for benchmarks."""

    def __init__(self, *, fsync=False, version=None, settings=None):
        super().__init__()
        self.bin = find_programs(str(version or os.environ.get("POSTGRES_VERSION", "")))
        self.settings = {
            "listen_addresses": self.host,
            "port": self.port,
            "unix_socket_directories": "",
            **({} if fsync else QUICK),
            **(settings or {}),
        }

    def prepare(self):
        data = self.directory / "data"
        options = ["--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        initdb = subprocess.run(
            [self.bin / "initdb", *options, f"--username={self.user}", data],
            cwd=self.directory,
            capture_output=True,
            text=True,
            **unprivileged(),
        )
        if initdb.returncode:
            raise RuntimeError(f"initdb failed:\n{initdb.stderr}")
        flags = [f"--{name}={value}" for name, value in self.settings.items()]
        return [self.bin / "postgres", "-D", data, *flags]

    def create_database(self, name):
        """Create an empty database, in place of any of that name, and return its URL."""
        self.drop_database(name)
        with self.connect() as connection:
            connection.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
        return self.url(name)

    def drop_database(self, name):
        statement = sql.SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)")
        with self.connect() as connection:
            connection.execute(statement.format(sql.Identifier(name)))


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), Postgres() as server:
        print(f"DATABASE_URL={server.url()}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
