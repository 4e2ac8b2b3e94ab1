"""A throwaway PgBouncer in transaction mode."""

import os
import shutil
import signal

from .servers import Server, from_conda_forge


def find_program():
    if program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin"):
        return program
    from rattler.exceptions import SolverError

    try:
        return from_conda_forge("pgbouncer", "pgbouncer") / "pgbouncer"
    except SolverError as error:
        raise RuntimeError(
            "PgBouncer is neither installed nor on conda-forge. Install it, for example with "
            "`apt-get install pgbouncer`."
        ) from error


class PgBouncer(Server):
    """Pools every database of `server`. Keywords are settings of pgbouncer.ini."""

    # SIGINT would wait for open transactions.
    stop_signal = signal.SIGQUIT

    def __init__(self, server, **settings):
        super().__init__()
        self._server = server
        self.settings = {
            "listen_addr": self.host,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            "default_pool_size": 5,
            "max_client_conn": 500,
            "server_login_retry": 1,
            # Each transaction gets another server connection, which exposes reliance on a session.
            "server_round_robin": 1,
            **settings,
        }

    def prepare(self):
        lines = [
            "[databases]",
            f"* = host={self._server.host} port={self._server.port} user={self.user}",
            "[pgbouncer]",
            *(f"{name} = {value}" for name, value in self.settings.items()),
        ]
        configuration = self.directory / "pgbouncer.ini"
        configuration.write_text("\n".join(lines) + "\n")
        configuration.chmod(0o644)
        return [find_program(), configuration]
