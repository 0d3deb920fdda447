"""Where the socket and the captures are when the settings do not say."""

import errno
import os
import pwd
import socket
import stat
from pathlib import Path

from underrun import protocol
from underrun.errors import UnderrunError
from underrun.settings.values import parse_argument, socket_path

SYSTEM_SOCKET = Path(protocol.SYSTEM_SOCKET)
SYSTEM_DATA_DIR = Path("/var/lib/underrun")


def user_socket() -> Path:
    """Under /tmp, since batch jobs often lack `XDG_RUNTIME_DIR` and homes are on NFS."""
    return Path(protocol.user_socket())


def default_socket() -> Path:
    """Where a daemon of this user listens."""
    return _socket_from_environment() or (SYSTEM_SOCKET if _is_system_user() else user_socket())


def default_data_dir() -> Path:
    """A user's is named after the host, since hosts may share a home."""
    if _is_system_user():
        return SYSTEM_DATA_DIR
    for base in (os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~/.local/state")):
        if os.path.isabs(base):
            return Path(base, "underrun", socket.gethostname())
    return user_socket().parent / "data"  # A container's arbitrary uid has no home.


def find_socket(explicit: Path | None) -> Path:
    """Where a client looks for the daemon. With none running, the likeliest place."""
    if explicit is not None:
        return parse_argument("--socket", str(explicit), socket_path)
    if named := _socket_from_environment():
        return named
    if may_be_listening(SYSTEM_SOCKET):
        return SYSTEM_SOCKET
    own = user_socket()
    check_user_directory(own.parent)
    if may_be_listening(own):
        return own
    return SYSTEM_SOCKET if os.path.lexists(SYSTEM_SOCKET) else default_socket()


def check_user_directory(directory: Path) -> None:
    """Refuses a per-user directory in which somebody else could have put a socket."""
    try:
        found = directory.lstat()
    except FileNotFoundError:
        return
    remedy = "or name another socket in UNDERRUN_SOCKET"
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise UnderrunError(
            f"{directory} is not a directory of yours (its owner is uid {found.st_uid}). "
            f"Have it removed, {remedy}."
        )
    if found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise UnderrunError(
            f"Other users can write to {directory}. Run `chmod 700 {directory}`, {remedy}."
        )


def _is_system_user() -> bool:
    try:
        return os.geteuid() == 0 or pwd.getpwuid(os.geteuid()).pw_name == protocol.SERVICE_USER
    except KeyError:
        return False


def _socket_from_environment() -> Path | None:
    if not (named := os.environ.get("UNDERRUN_SOCKET")):
        return None
    return parse_argument("UNDERRUN_SOCKET", str(Path(named).absolute()), socket_path)


def may_be_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(str(path)) in (0, errno.EAGAIN)  # A full backlog: busy, but there.
