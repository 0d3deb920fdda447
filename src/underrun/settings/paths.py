"""Where the socket and the captures are when the settings do not say."""

import os
import pwd
import socket
import stat
from pathlib import Path

from underrun import protocol
from underrun.errors import UnderrunError, UsageError
from underrun.text import printable

SYSTEM_SOCKET = Path(protocol.SYSTEM_SOCKET)
SYSTEM_DATA_DIR = Path("/var/lib/underrun")
MAX_SOCKET_PATH_BYTES = 107
"""The kernel's `sun_path`, less its final NUL."""


def user_socket() -> Path:
    """Under /tmp, since batch jobs often lack `XDG_RUNTIME_DIR` and homes are on NFS."""
    return Path(protocol.user_socket())


def default_socket() -> Path:
    """Where a daemon of this user listens."""
    return _socket_from_environment() or (SYSTEM_SOCKET if _is_system() else user_socket())


def default_data_dir() -> Path:
    """A user's is named after the host, since hosts may share a home."""
    if _is_system():
        return SYSTEM_DATA_DIR
    for base in (os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~/.local/state")):
        if os.path.isabs(base):
            return Path(base, "underrun", socket.gethostname())
    return user_socket().parent / "data"  # A container's arbitrary uid has no home.


def find_socket(explicit: Path | None) -> Path:
    """Where a client looks for the daemon. With none running, the likeliest place."""
    if explicit is not None:
        return _short_enough(explicit, "--socket")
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


def _is_system() -> bool:
    try:
        return os.geteuid() == 0 or pwd.getpwuid(os.geteuid()).pw_name == protocol.SERVICE_USER
    except KeyError:
        return False


def _socket_from_environment() -> Path | None:
    named = os.environ.get("UNDERRUN_SOCKET")
    return _short_enough(Path(named).absolute(), "UNDERRUN_SOCKET") if named else None


def _short_enough(path: Path, source: str) -> Path:
    if (length := len(os.fsencode(path))) > MAX_SOCKET_PATH_BYTES:
        raise UsageError(
            f"{source} is {printable(str(path))}, which is {length} bytes long. "
            f"A socket's path may have at most {MAX_SOCKET_PATH_BYTES}: choose a shorter one."
        )
    return path


def may_be_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except OSError as error:
            return isinstance(error, BlockingIOError)  # A full backlog: busy, but there.
    return True
