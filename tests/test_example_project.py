"""The example project, run as `make demo` and `make serve` run it."""

import os
import re
import shutil
import signal
import socket
import sys
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest
from django.db import connection

from tests.support import GROUP, wait_until
from tests.support.processes import Process
from tests.support.servers import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def manage(request, tmp_path):
    """Starts a command of a fresh copy of the example, on the kind of database under test."""
    project = tmp_path / "example_project"
    shutil.copytree(ROOT / project.name, project, ignore=shutil.ignore_patterns("db.sqlite3*"))
    url = ""
    if connection.vendor == "postgresql":
        url = request.getfixturevalue("postgres_server").create_database("example")
    environment = {
        **os.environ,
        "DJANGO_SETTINGS_MODULE": "config.settings",
        "DATABASE_URL": url,
        "PYTHONWARNINGS": "error,ignore::ResourceWarning",
    }
    processes = []

    def start(*arguments, **env):
        command = [sys.executable, project / "manage.py", *arguments]
        log = tmp_path / f"{len(processes)}.log"
        processes.append(Process(command, log, env=environment | env))
        return processes[-1]

    yield start
    for process in processes:
        process.close()
        print(process.output)


class Visitor:
    """A browser without the rendering, on the site that `serve` announces."""

    def __init__(self, server):
        server.wait_for_output("Ctrl-C stops everything", 60)
        self.url = re.search(r"Shop: +(\S+)/", server.output)[1]
        self.password = re.search(r"with the password (\S+)", server.output)[1]
        self._open = build_opener(ProxyHandler({}), HTTPCookieProcessor()).open

    def get(self, path, data=None):
        try:
            with self._open(self.url + path, data, timeout=30) as response:
                return response.read().decode()
        except HTTPError as error:
            error.close()
            raise

    def submit(self, path, **fields):
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', self.get(path))[1]
        return self.get(path, urlencode({**fields, "csrfmiddlewaretoken": token}).encode())

    def log_in(self, password):
        return self.submit("/admin/login/?next=/admin/", username="shop-demo", password=password)


def test_demo_shows_a_success_a_retry_a_timeout_and_a_shared_schedule(manage):
    demo = manage("demo")
    assert demo.wait(90) == 0
    wait_until(lambda: not demo.tree())

    assert f"on {connection.display_name}" in demo.output
    assert re.findall(r"job \d+ (\S+ \S+ on attempt \d)", demo.output) == [
        "callUrl succeeded on attempt 1",
        "writeReceipt succeeded on attempt 1",
        "callUrl succeeded on attempt 2",
        "callUrl timed-out on attempt 2",
        "callUrl:timeout succeeded on attempt 1",
    ]
    runs = re.findall(r"tick at (\S+) ran in processor (\d+)", demo.output)
    ticks, processors = zip(*runs, strict=True)
    assert len(set(ticks)) == len(ticks) >= 5
    assert set(processors) == set(re.search(r"processors (\d+) and (\d+)", demo.output).groups())


def test_serve_runs_the_shop_the_admin_and_a_processor_until_ctrl_c(manage):
    server = manage("serve", "--port", "0")
    visitor = Visitor(server)

    elsewhere = f"{visitor.url}/elsewhere/"
    assert "Select a valid choice" in visitor.submit("/", customer="Eve", product=elsewhere)
    visitor.submit("/", customer="<b>Ada</b>", product="tea", url=elsewhere)
    wait_until(lambda: "<td>succeeded</td>" in visitor.get("/"))
    wait_until(lambda: "ordering tea, &lt;b&gt;Ada&lt;/b&gt;." in visitor.get("/"))
    server.wait_for_output("GET /suppliers/tea/1/")
    assert "/elsewhere/" not in server.output

    assert "Log out" in visitor.log_in(visitor.password)
    assert "callUrl" in visitor.get("/admin/task_coordinator/job/")
    wait_until(lambda: "count-orders" in visitor.get("/admin/task_coordinator/intervallock/"))

    server.signal(signal.SIGINT, GROUP)
    assert server.wait() == 0
    wait_until(lambda: not server.tree())
    assert "Traceback" not in server.output


def test_serve_makes_a_new_password_at_each_start(manage):
    first = manage("serve", "--port", "0")
    old_password = Visitor(first).password
    assert first.stop() == 0

    visitor = Visitor(manage("serve", "--port", "0"))
    assert "Log out" not in visitor.log_in(old_password)
    assert "Log out" in visitor.log_in(visitor.password)


def test_serve_says_what_to_do_when_its_port_is_taken(manage):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server = manage("serve", "--port", taken.getsockname()[1])
        assert server.wait() == 1
    assert "Pick another" in server.output
    assert "Traceback" not in server.output
