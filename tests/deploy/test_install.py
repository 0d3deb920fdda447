"""install.sh, in a mount namespace that keeps its changes from the machine.

Only pip is replaced, as it would download: it links the underrun under test instead.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import Program
from support import require_program

INSTALL = Path(__file__).parents[2] / "systemd/install.sh"
NAMESPACE = """
mount -t tmpfs tmpfs /run
for directory in /etc /opt /usr/local/bin; do
    layer=/run/layers$directory
    mkdir -p $layer/upper $layer/work
    mount -t overlay -o lowerdir=$directory,upperdir=$layer/upper,workdir=$layer/work - $directory
done
rm -rf /etc/underrun /opt/underrun
echo ready && exec sleep infinity
"""
PIP = rf"""
from pathlib import Path

def main():
    program = Path("/opt/underrun/bin/underrun")
    program.write_text('#!/bin/sh\nexec {sys.executable} -m underrun "$@"')
    program.chmod(0o755)
"""


class Machine:
    def __init__(self, pid, directory):
        self._inside = [require_program("nsenter"), f"--target={pid}", "--mount"]
        self._env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(directory)}
        for package in ("pip", "pip/_internal", "pip/_internal/cli"):
            (directory / package).mkdir()
            (directory / package / "__init__.py").touch()
        (directory / "pip/_internal/cli/main.py").write_text(PIP)

    def run(self, *command, status=0, **variables):
        result = subprocess.run(
            [*self._inside, *command], env=self._env | variables, capture_output=True, text=True
        )
        assert result.returncode == status, result.stdout + result.stderr
        return (result.stdout + result.stderr).strip()

    def tokens(self):
        return self.run("cat", "/etc/underrun/control.token", "/etc/underrun/read.token").split()


@pytest.fixture
def machine(tmp_path):
    if os.geteuid():
        pytest.skip("install.sh needs root")
    for program in ("systemd-sysusers", "systemd-tmpfiles", "/usr/bin/python3"):
        require_program(program)
    command = [require_program("unshare"), "--mount", "sh", "-ec", NAMESPACE]
    with Program(command, tmp_path / "log") as holder:
        holder.wait_for("ready")
        yield Machine(holder.pid, tmp_path)


def test_a_token_is_replaced_only_by_a_valid_one_and_never_in_silence(machine):
    said = machine.run(INSTALL, UNDERRUN_CONTROL_TOKEN="first")
    control, read = machine.tokens()
    assert control == "first" and "Made up /etc/underrun/read.token" in said
    assert machine.run("stat", "-c", "%U %a", "/run/underrun") == "underrun 755"

    said = machine.run(INSTALL, UNDERRUN_CONTROL_TOKEN="second")
    assert machine.tokens() == ["second", read]
    assert "Replaced /etc/underrun/control.token" in said and "reload" in said
    assert "Kept /etc/underrun/read.token" in said and "second" not in said
    assert machine.run("stat", "-c", "%G %a", "/etc/underrun/control.token") == "underrun 640"

    for wrong in ("two words", "pasted\r", "two\nlines", "naïve"):
        said = machine.run(
            INSTALL, status=2, UNDERRUN_CONTROL_TOKEN="third", UNDERRUN_READ_TOKEN=wrong
        )
        assert "UNDERRUN_READ_TOKEN holds" in said and machine.tokens() == ["second", read]


def test_a_new_python_replaces_the_old_and_is_then_kept(machine):
    machine.run(INSTALL)
    machine.run("cp", "/usr/bin/python3", "/opt/other-python")
    for variables in ({"UNDERRUN_PYTHON": "/opt/other-python"}, {}):
        machine.run(INSTALL, **variables)
        assert machine.run("readlink", "-e", "/opt/underrun/bin/python") == "/opt/other-python"
