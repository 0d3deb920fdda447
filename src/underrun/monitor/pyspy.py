"""Stacks of a process whose agent cannot run, by py-spy, where that is installed and permitted."""

import shutil
import time

import msgspec
from msgspec.structs import replace

from underrun import stored
from underrun.errors import UnderrunError
from underrun.frames import is_library
from underrun.monitor.children import run_child
from underrun.records import Record
from underrun.records.recording import Frame, Recording, Thread

TIMEOUT_S = 15.0


class _Frame(Record, frozen=True):
    """A frame in py-spy's JSON."""

    name: str
    filename: str
    line: int


class _Thread(Record, frozen=True):
    """A thread in py-spy's JSON."""

    frames: list[_Frame]
    thread_name: str | None = None
    owns_gil: bool = False


async def record(pid: int, rank: int | None, steps: int) -> bytes:
    """A gzipped `Recording` that holds only threads. Raises `UnderrunError` with the remedy."""
    if (program := shutil.which("py-spy")) is None:
        raise UnderrunError("for its stacks, install py-spy on the daemon's PATH")
    try:
        # Without --nonblocking py-spy stops the process, and leaves it so if it is killed.
        arguments = ("dump", "--json", "--nonblocking", "--pid", str(pid))
        dump = await run_child(program, *arguments, timeout_s=TIMEOUT_S)
        threads = msgspec.json.decode(dump, type=list[_Thread])
    except (UnderrunError, msgspec.DecodeError) as error:
        raise UnderrunError(f"py-spy failed ({error}); it needs CAP_SYS_PTRACE") from error
    threads = [thread for thread in threads if not _is_agent_thread(thread)]
    frames: dict[Frame, int] = {}
    stacks = tuple(
        tuple(frames.setdefault(_frame(f), len(frames)) for f in thread.frames if not _in_agent(f))
        for thread in threads
    )
    training = max(threads, key=lambda t: (t.owns_gil, t.thread_name == "MainThread"), default=None)
    named = tuple(
        Thread(thread.thread_name or "native", thread is training, index)
        for index, thread in enumerate(threads)
    )
    recording = Recording(
        taken_at=time.time(), now_s=0.0, frames=tuple(frames), stacks=stacks, threads=named
    )
    return stored.encode(replace(recording, step_count=steps, rank=rank))


def _frame(frame: _Frame) -> Frame:
    return Frame(frame.filename, frame.line, frame.name, is_library(frame.filename))


def _in_agent(frame: _Frame) -> bool:
    return "underrun/agent/" in frame.filename


def _is_agent_thread(thread: _Thread) -> bool:
    """Only an older agent's thread has a name."""
    return thread.thread_name == "underrun" or any(map(_in_agent, thread.frames[-1:]))
