"""Someone who follows a page of the manual in a folder of their own."""

import contextlib
import itertools
import os
import re
import shlex
import sys
from pathlib import Path

from tests.support.processes import Process

# Resolved: under tox, tests/ is a link into the checkout.
CHECKOUT = Path(__file__).resolve().parents[2]
# The tests run where the package is already installed.
INSTALLING = re.compile(r"python3 -m venv |\. \.venv/bin/activate|pip install ")
PROGRAMS = {"python": [sys.executable], "django-admin": [sys.executable, "-m", "django"]}
RUN_SESSION = """
import doctest, sys
session = doctest.DocTestParser().get_doctest({!r}, {{}}, "the shell", None, 0)
sys.exit(doctest.DocTestRunner().run(session).failed)
"""


def blocks(page):
    """The language and text of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```$", (CHECKOUT / page).read_text(), re.M | re.S)


class Reader(contextlib.ExitStack):
    """`database` is an entry for DATABASES, or None to keep startproject's."""

    def __init__(self, folder, database):
        super().__init__()
        self.folder, self._database = folder, database
        self.processor = None
        self._numbers = itertools.count()

    def follow(self, page):
        for language, text in blocks(page):
            if language == "python":
                self.append(re.match(r"# (\S+)", text)[1], text)
            elif language == "pycon":
                self.succeed("python", "manage.py", "shell", "-c", RUN_SESSION.format(text))
            elif language == "console":
                for line, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.M):
                    if not INSTALLING.match(line):
                        self.type(line, shown)

    def append(self, path, text):
        with (self.folder / path).open("a") as file:
            file.write(f"\n{text}\n")

    def type(self, line, shown=""):
        """Run a command, whose output has the lines `shown`, with "..." for anything."""
        lines = (re.escape(line).replace(r"\.\.\.", ".*") for line in shown.splitlines())
        expected = re.compile(r"\n(?:.*\n)*?".join(lines))
        if line.endswith("runprocessor"):
            if self.processor:
                assert self.processor.stop() == 0
            self.processor = process = self.start(*shlex.split(line))
            process.wait_for(lambda: process.is_serving() and expected.search(process.output), 60)
        else:
            output = self.succeed(*shlex.split(line))
            assert expected.search(output), output
        if "startproject" in line and self._database:
            self.append("mysite/settings.py", f"DATABASES['default'] = {self._database!r}")

    def succeed(self, *words):
        process = self.start(*words)
        assert process.wait(90) == 0, process.output
        return process.output

    def start(self, program, *arguments):
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1"}
        del environment["DJANGO_SETTINGS_MODULE"]
        log = self.folder.parent / f"{self.folder.name}-{next(self._numbers)}.log"
        command = [*PROGRAMS[program], *arguments]
        return self.enter_context(Process(command, log, cwd=self.folder, env=environment))
