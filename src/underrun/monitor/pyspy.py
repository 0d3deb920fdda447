"""Runs py-spy, which reads the Python stacks of a process from outside."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from typing import NamedTuple

import msgspec

from underrun.errors import UnderrunError
from underrun.frames import is_library
from underrun.monitor.children import run_child
from underrun.records import Record
from underrun.records.recording import Frame

TIMEOUT_S = 15.0
RATE = 25
"""Samples a second."""
NO_PTRACE = (
    "py-spy may not read it. That takes root or CAP_SYS_PTRACE, which a daemon gets from "
    "systemd/py-spy.conf and a container from `--cap-add SYS_PTRACE`. Try `sudo {command}`"
)
NOT_PYTHON = (
    "py-spy finds no Python in it that it can read ({error}). Name the pid of the `python` "
    "process itself, and for a recent Python upgrade py-spy"
)
_THREAD = re.compile(r'(?:Process (\d+) )?Thread (\S+) "(.*)"', re.DOTALL)
_PROCESS = re.compile(r"process (\d+):")

Stack = tuple[Frame, ...]
"""Innermost first."""


class ThreadSamples(NamedTuple):
    pid: int
    id: str
    name: str
    stacks: list[Stack]
    """Oldest first."""
    owns_gil: bool = False
    lineage: frozenset[int] = frozenset()
    """Its process, and those above it as far as the one that was named."""


class _Frame(Record, frozen=True):
    """In a dump."""

    name: str
    filename: str
    line: int


class _Thread(Record, frozen=True):
    """In a dump."""

    thread_id: int
    frames: list[_Frame]
    thread_name: str | None = None
    owns_gil: bool = False


class _SharedFrame(Record, frozen=True):
    """In speedscope's format, like the next two."""

    name: str
    file: str | None = None
    line: int | None = None


class _Profile(Record, frozen=True):
    name: str
    samples: list[list[int]]
    """Outermost frame first."""


class _Speedscope(Record, frozen=True):
    profiles: list[_Profile]
    shared: dict[str, list[_SharedFrame]]


def find() -> str:
    """Like all that follows, it raises `UnderrunError` with a clause that has the remedy."""
    # An environment that is not activated has its programs beside its interpreter.
    places = (sysconfig.get_path("scripts"), os.path.dirname(sys.executable), *os.get_exec_path())
    if program := shutil.which("py-spy", path=os.pathsep.join(places)):
        return os.path.abspath(program)
    install = shlex.join((sys.executable, "-m", "pip", "install", "py-spy"))
    raise UnderrunError(f"py-spy, which reads its stacks, is missing. Run `{install}`")


async def dump(program: str, pid: int) -> list[ThreadSamples]:
    """One stack of each thread."""
    output = await _run(program, pid, ["dump", "--json"], TIMEOUT_S)
    try:
        threads = msgspec.json.decode(output.decode(errors="replace"), type=list[_Thread])
    except msgspec.DecodeError as error:
        raise _unreadable(error) from error
    found = []
    for thread in threads:
        stack = tuple(_frame(f.filename, f.line, f.name) for f in thread.frames)
        name = thread.thread_name or "native"
        found.append(ThreadSamples(pid, str(thread.thread_id), name, [stack], thread.owns_gil))
    return _without_agent(found)


async def sample(program: str, pid: int, seconds: int, descendants: bool) -> list[ThreadSamples]:
    """The process's threads. Its `descendants` are read whoever owns them."""
    arguments = ["record", "--idle", "--full-filenames", f"--rate={RATE}", f"--duration={seconds}"]
    arguments += ["--format=speedscope", "--output=/dev/stdout", *["--subprocesses"] * descendants]
    output = await _run(program, pid, arguments, seconds + TIMEOUT_S)
    document = output[output.find(b"{") : output.rfind(b"}") + 1]  # Between its own messages.
    try:
        file = msgspec.json.decode(document.decode(errors="replace"), type=_Speedscope)
    except msgspec.DecodeError as error:
        raise _unreadable(error) from error
    frames = [_frame(f.file or "", f.line or 0, f.name) for f in file.shared["frames"]]
    found = []
    for profile in file.profiles:
        if (named := _THREAD.fullmatch(profile.name)) and profile.samples:
            # It puts each process above its stacks, as a frame with no file.
            stacks = [tuple(frames[i] for i in s[::-1] if frames[i].file) for s in profile.samples]
            owner, name = int(named[1] or pid), named[3] or "native"
            above = (_PROCESS.match(file.shared["frames"][i].name) for i in profile.samples[0])
            lineage = frozenset(int(process[1]) for process in above if process)
            found.append(ThreadSamples(owner, named[2], name, stacks, lineage=lineage))
    return _without_agent(found)


async def _run(program: str, pid: int, arguments: list[str], timeout_s: float) -> bytes:
    # Without --nonblocking py-spy stops the process, and leaves it so if it is killed.
    command = (program, *arguments, "--nonblocking", f"--pid={pid}")
    try:
        return await run_child(*command, timeout_s=timeout_s)
    except UnderrunError as error:
        raise UnderrunError(_why_failed(pid, error)) from error


def _why_failed(pid: int, error: UnderrunError) -> str:
    """The kernel is asked, as py-spy's words differ by release. Opening reads nothing."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except PermissionError:
        command = (sys.executable, "-m", "underrun", "profile", "--pid", str(pid))
        return NO_PTRACE.format(command=shlex.join(command))
    except OSError:
        return "it has exited"
    return NOT_PYTHON.format(error=error)


def _unreadable(error: Exception) -> UnderrunError:
    return UnderrunError(f"py-spy's output cannot be read ({error}). Install py-spy 0.4 or newer")


def _frame(file: str, line: int, function: str) -> Frame:
    """A recent py-spy puts the class before a method's name, and the agent does not."""
    return Frame(file, line, function.rpartition(".")[2], is_library(file))


def _without_agent(threads: list[ThreadSamples]) -> list[ThreadSamples]:
    """Only an older agent's thread has a name."""
    return [
        thread._replace(stacks=[tuple(f for f in s if not _in_agent(f)) for s in thread.stacks])
        for thread in threads
        if thread.name != "underrun" and not any(map(_in_agent, thread.stacks[-1][-1:]))
    ]


def _in_agent(frame: Frame) -> bool:
    return "underrun/agent/" in frame.file
