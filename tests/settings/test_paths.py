import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from underrun.errors import UnderrunError, UsageError
from underrun.monitor.settings import load
from underrun.settings import paths


@pytest.fixture
def places(monkeypatch):
    monkeypatch.delenv("UNDERRUN_SOCKET", raising=False)
    with tempfile.TemporaryDirectory() as directory:  # Shorter than pytest's own.
        found = SimpleNamespace(system=Path(directory, "s"), user=Path(directory, "user", "s"))
        found.user.parent.mkdir(mode=0o700)
        monkeypatch.setattr(paths, "SYSTEM_SOCKET", found.system)
        monkeypatch.setattr(paths, "user_socket", lambda: found.user)
        yield found


@contextlib.contextmanager
def listening(path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen(0)
        yield


def test_clients_try_the_flag_the_variable_the_system_and_the_user(places, monkeypatch):
    with listening(places.system), listening(places.user):
        for _ in range(3):  # By the last, the backlog is full.
            assert paths.find_socket(None) == places.system
        monkeypatch.setenv("UNDERRUN_SOCKET", "/named")
        assert paths.find_socket(None) == load(None).socket == Path("/named")
        assert paths.find_socket(Path("/flag")) == Path("/flag")


def test_a_stale_system_socket_does_not_hide_the_users_daemon(places):
    with listening(places.system):
        pass
    with listening(places.user):
        assert paths.find_socket(None) == places.user
    assert paths.find_socket(None) == places.system


def test_a_directory_that_others_could_have_filled_is_refused(places, monkeypatch):
    places.user.parent.chmod(0o777)
    with pytest.raises(UnderrunError, match="chmod 700"):
        paths.find_socket(None)
    places.user.parent.chmod(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(UnderrunError, match="not a directory of yours"):
        paths.find_socket(None)


def test_too_long_a_path_is_refused(monkeypatch):
    monkeypatch.setenv("UNDERRUN_SOCKET", "/" + "x" * 107)
    with pytest.raises(UsageError, match=r"UNDERRUN_SOCKET .* 108 bytes"):
        load(None)


@pytest.mark.parametrize(
    ("uid", "name", "socket_path", "data_dir"),
    [
        (0, "root", "/run/underrun/underrun.sock", "/var/lib/underrun"),
        (998, "underrun", "/run/underrun/underrun.sock", "/var/lib/underrun"),
        (1000, "ada", "/tmp/underrun-1000/underrun.sock", "/home/.local/state/underrun/{host}"),
    ],
)
def test_defaults_depend_on_who_runs_the_daemon(monkeypatch, uid, name, socket_path, data_dir):
    monkeypatch.delenv("UNDERRUN_SOCKET", raising=False)
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", "/home")
    monkeypatch.setattr(os, "geteuid", lambda: uid)
    monkeypatch.setattr(paths.pwd, "getpwuid", lambda _: SimpleNamespace(pw_name=name))
    found = load(None)
    assert found.socket == Path(socket_path)
    assert found.data_dir == Path(data_dir.format(host=socket.gethostname()))


def test_finding_the_socket_does_not_import_yaml():
    code = "import sys, underrun.settings.paths; sys.exit('yaml' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
