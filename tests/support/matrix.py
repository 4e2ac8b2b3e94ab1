"""Runs tox with the Pythons that tox.ini names: from PATH, from pyenv, or else from conda-forge."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from .servers import ROOT, from_conda_forge


def find_python(version):
    name = f"python{version}"
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for program in [shutil.which(name), *pyenv.glob(f"versions/{version}.*/bin/{name}")]:
        # pyenv puts a shim on PATH for versions that it then refuses to run.
        if program and subprocess.run([program, "-V"], capture_output=True).returncode == 0:
            return Path(program)
    return from_conda_forge(f"python {version}.*", f"python-{version}") / name


def main():
    versions = re.findall(r"base_python = python(\S+)", (ROOT / "tox.ini").read_text())
    pythons = [find_python(version) for version in versions]
    command = [sys.executable, "-m", "tox", "run", "--discover", *pythons, "-c", ROOT]
    return subprocess.run([*command, *sys.argv[1:]]).returncode


if __name__ == "__main__":
    sys.exit(main())
