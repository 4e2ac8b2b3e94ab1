"""A throwaway Redis for Celery, from PATH or else from conda-forge."""

import shutil
import socket

from tests.support.servers import Server, from_conda_forge, is_reachable


class Redis(Server):
    def prepare(self):
        program = shutil.which("redis-server")
        if not program or not is_reachable(program):
            program = from_conda_forge("redis-server", "redis") / "redis-server"
        return [program, "--bind", self.host, "--port", str(self.port), "--save", ""]

    def url(self):
        return f"redis://{self.host}:{self.port}"

    def crash(self):
        self.stop()

    def _is_ready(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"Redis did not start:\n{self.log}")
        with socket.socket() as probe:
            return probe.connect_ex((self.host, self.port)) == 0
