"""A child process and its descendants, to watch, signal, freeze and kill."""

import contextlib
import os
import shlex
import signal
import subprocess

import psutil

from .servers import Watchdog
from .waiting import wait_until

SUPERVISOR, WORKERS, GROUP, TREE = "supervisor", "workers", "group", "tree"
# A worker's main thread and its lifeline to the supervisor.
THREADS_WHILE_BOOTING = 2


def is_alive(process):
    """Whether a pid or a `psutil.Process` still runs. A zombie does not."""
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Process:
    """A command in a session of its own, with its output in the file `log`."""

    def __init__(self, command, log, **popen_options):
        self.command = [str(word) for word in command]
        self._log = log
        self._seen = set()
        self._closed = False
        with open(log, "ab") as output:
            self._popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **popen_options,
            )
        self.pid = self._popen.pid
        self._watchdog = Watchdog('kill -KILL "-$1"', self.pid)

    def __repr__(self):
        return f"<process {self.pid}: {shlex.join(self.command[1:])}>"

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    @property
    def output(self):
        """Standard output and error so far, its descendants' included."""
        return self._log.read_text(errors="replace")

    @property
    def returncode(self):
        return self._popen.poll()

    def tree(self):
        """Every live process that descends from the command, orphans too, as `psutil.Process`."""
        for pid in [] if self._closed else psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.pid:
                    self._seen.add(psutil.Process(pid))
        # One that has left the session is known only through its parent.
        for process in list(self._seen):
            with contextlib.suppress(psutil.Error):
                if process.pid == self.pid or process.ppid() not in {p.pid for p in self._seen}:
                    self._seen.update(process.children(recursive=True))
        self._seen = set(filter(is_alive, self._seen))
        return sorted(self._seen, key=lambda process: (process.pid != self.pid, process.pid))

    def workers(self):
        """The live worker processes, without multiprocessing's resource tracker."""
        found = []
        for process in self.tree():
            with contextlib.suppress(psutil.Error):
                if "--multiprocessing-fork" in process.cmdline():
                    found.append(process)
        return found

    def is_serving(self):
        """Whether every worker has set Django up and started its dispatcher."""
        with contextlib.suppress(psutil.Error):
            threads = [worker.num_threads() for worker in self.workers()]
            return min(threads, default=0) > THREADS_WHILE_BOOTING
        return False

    def signal(self, signum, to=SUPERVISOR):
        """GROUP is what a terminal's Ctrl-C reaches; TREE is what systemd's stop reaches."""
        if to == SUPERVISOR:
            self._popen.send_signal(signum)
        elif to == GROUP:
            os.killpg(self.pid, signum)
        else:
            for process in {WORKERS: self.workers, TREE: self.tree}[to]():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signum)

    def freeze(self, to=TREE):
        self.signal(signal.SIGSTOP, to)

    def thaw(self, to=TREE):
        self.signal(signal.SIGCONT, to)

    def kill(self, to=TREE):
        """SIGKILL. A TREE dies as its host would: no part of it sees another go."""
        if to != TREE:
            self.signal(signal.SIGKILL, to)
            return
        self.freeze()

        def is_gone():
            self.signal(signal.SIGKILL, TREE)
            return not self.tree()

        wait_until(is_gone, message=f"{self} to die")
        self._popen.wait()

    def wait(self, timeout=30):
        """Wait for the command to exit, and return its exit code."""
        __tracebackhide__ = True
        wait_until(lambda: self.returncode is not None, timeout, f"{self} to exit")
        return self.returncode

    def stop(self, timeout=30):
        """Send SIGTERM, and return the exit code."""
        __tracebackhide__ = True
        self.signal(signal.SIGTERM)
        return self.wait(timeout)

    def wait_for(self, condition, timeout=30, message=None):
        """`wait_until`, which gives up at once if the command exits."""
        __tracebackhide__ = True

        def check():
            code = self.returncode
            value = condition()
            assert value or code is None, f"{self} exited with {code}:\n{self.output}"
            return value

        return wait_until(check, timeout, message or f"{self}")

    def wait_for_output(self, text, timeout=30, *, count=1):
        __tracebackhide__ = True
        self.wait_for(lambda: self.output.count(text) >= count, timeout, f"{text!r} from {self}")

    def close(self):
        if not self._closed:
            self.kill()
            self._watchdog.dismiss()
            self._closed = True
