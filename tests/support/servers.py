"""What the throwaway servers share: a port, a directory, a user and a sure clean-up."""

import asyncio
import atexit
import fcntl
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg

from .waiting import wait_until

ROOT = Path(__file__).resolve().parents[2]
HOST = "127.0.0.1"

CLEAN_UP = """
if [ -f "$1/pid" ]; then kill -QUIT "$(cat "$1/pid")"; sleep 1; fi
rm -rf "$1"
"""


def free_port():
    """A port below the ephemeral range, which no client can take while its server is down."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        return port


def unprivileged():
    """Keywords for `subprocess`: PostgreSQL and PgBouncer refuse to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def is_reachable(path):
    """Whether the servers' user may enter or run `path`; it may not under /root."""
    return subprocess.run(["test", "-x", path], cwd="/", **unprivileged()).returncode == 0


def from_conda_forge(spec, name):
    """Install `spec` under .cache/, once, and return the directory of its programs."""
    cache = ROOT / ".cache"
    cache.mkdir(exist_ok=True)
    prefix = cache / name
    if not is_reachable(cache):
        prefix = Path(tempfile.mkdtemp(prefix=f"{name}-"))
        prefix.chmod(0o755)
        atexit.register(shutil.rmtree, prefix, ignore_errors=True)
    with open(cache / "install.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / ".installed").exists():
            asyncio.run(_install(spec, prefix, cache / "packages"))
            (prefix / ".installed").touch()
    return prefix / "bin"


async def _install(spec, prefix, packages):
    import rattler

    records = await rattler.solve(
        ["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, cache_dir=packages, show_progress=False)


class Watchdog:
    """Runs a shell script if this process dies, however it dies, before `dismiss()`."""

    def __init__(self, script, argument):
        self._shell = subprocess.Popen(
            ["sh", "-c", f"read _\n{script}", "watchdog", str(argument)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def dismiss(self):
        self._shell.kill()
        self._shell.stdin.close()
        self._shell.wait()


class Server:
    """A server that speaks PostgreSQL's protocol on loopback, for the length of a `with` block."""

    host = HOST
    user = "postgres"
    stop_signal = signal.SIGINT

    def __init__(self):
        self.port = free_port()
        self._process = None

    def prepare(self):
        """Write what the server needs into `self.directory`, and return its command line."""
        raise NotImplementedError

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix=f"{type(self).__name__.lower()}-"))
        self._watchdog = Watchdog(CLEAN_UP, self.directory)
        try:
            if owner := unprivileged():
                os.chown(self.directory, owner["user"], owner["group"])
            self._command = self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.crash()
        shutil.rmtree(self.directory, ignore_errors=True)
        self._watchdog.dismiss()

    @property
    def pid(self):
        return self._process.pid

    @property
    def log(self):
        return (self.directory / "log").read_text(errors="replace")

    def url(self, database="postgres"):
        return f"postgresql://{self.user}@{self.host}:{self.port}/{database}"

    def connect(self, database="postgres", **options):
        """A psycopg connection in autocommit mode, outside Django."""
        return psycopg.connect(self.url(database), **{"autocommit": True, **options})

    def start(self):
        """Start, on the same port each time, and return once it takes queries."""
        if self._process is not None:
            return
        with open(self.directory / "log", "ab") as log:
            self._process = subprocess.Popen(
                self._command,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **unprivileged(),
            )
        (self.directory / "pid").write_text(str(self.pid))
        wait_until(self._is_ready, 120, f"{self._command[0]} to start")

    def stop(self):
        """Shut down cleanly, without waiting for clients."""
        self._end(self.stop_signal)

    def crash(self):
        """Quit at once, with no checkpoint. It stays down until `start()`."""
        self._end(signal.SIGQUIT)

    def restart(self):
        self.stop()
        self.start()

    def _end(self, signum):
        if self._process is None:
            return
        self._process.send_signal(signum)
        self._process.wait(120)
        self._process = None
        (self.directory / "pid").unlink(missing_ok=True)

    def _is_ready(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"{self._command[0]} did not start:\n{self.log}")
        try:
            self.connect(connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True
