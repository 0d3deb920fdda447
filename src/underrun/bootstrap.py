"""The directory that enrols a job by being on its PYTHONPATH."""

import os
from pathlib import Path

from underrun.errors import UnderrunError
from underrun.protocol import BOOTSTRAP_SUFFIX

_PACKAGE = Path(__file__).parent
_INSTALLED = _PACKAGE / "agent" / "bootstrap"


def published(socket: Path) -> Path:
    return socket.with_name(socket.name + BOOTSTRAP_SUFFIX)


class Publication:
    """The agent beside the socket. It is read once, as an upgrade may replace it under us."""

    def __init__(self, socket: Path) -> None:
        root = self._root = published(socket)
        sources = [
            _PACKAGE / "protocol.py",
            _PACKAGE / "frames.py",
            *(_PACKAGE / "agent").glob("*.py"),
        ]
        files = {root / "_underrun" / p.relative_to(_PACKAGE): p.read_bytes() for p in sources}
        files[root / "_underrun/__init__.py"] = b""
        files[root / "sitecustomize.py"] = (_INSTALLED / "sitecustomize.py").read_bytes()
        self._files = files

    def is_whole(self) -> bool:
        return all(os.access(path, os.F_OK) for path in self._files)

    def publish(self) -> None:
        """File by file, since jobs may be reading it."""
        root = self._root
        try:
            for directory in (root, root / "_underrun", root / "_underrun" / "agent"):
                directory.mkdir(exist_ok=True)
                if directory.lstat().st_uid != os.geteuid():
                    raise UnderrunError(
                        f"{directory} is somebody else's. Remove it, or set `socket`."
                    )
                directory.chmod(0o755)
            for path, content in self._files.items():
                _replace(path, content)
        except OSError as error:
            raise UnderrunError(
                f"Cannot publish the agent in {root}: {error.strerror}. "
                "Set `socket` to another place."
            ) from error


def variables(socket: Path, chosen: bool) -> dict[str, str]:
    """What enrols a job. Unless the socket was `chosen`, a daemon that starts later is found."""
    directory = published(socket.absolute())
    found = {}
    if not os.path.exists(directory / "sitecustomize.py"):
        directory = _INSTALLED
    if chosen and (directory == _INSTALLED or "UNDERRUN_SOCKET" in os.environ):
        found["UNDERRUN_SOCKET"] = str(socket.absolute())
    others = (
        os.environ.get("PYTHONPATH", "").split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    )
    paths = [str(directory), *(path for path in others if path != str(directory))]
    return {"PYTHONPATH": os.pathsep.join(paths), **found}


def _replace(path: Path, content: bytes) -> None:
    if path.exists() and path.read_bytes() == content:
        return
    partial = path.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    partial.write_bytes(content)
    partial.chmod(0o444)
    partial.replace(path)
