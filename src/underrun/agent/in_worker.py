"""The agent inside a DataLoader worker: a thread that sleeps until the job's agent asks."""

from __future__ import annotations

import contextlib
from functools import partial
from os import read
from random import Random
from time import thread_time

from . import get_ident, stacks, switching, thread
from .descriptors import Descriptor
from .mailbox import Mailbox

JOB, WORKER = "job", "worker"
"""The names of their mailboxes."""
STACK, MEMORY = "stack", "memory"
"""What a worker can be asked for."""

_REST_S = 0.1


def start() -> None:
    """Called on the worker's main thread, before any of the job's code."""
    thread.start(partial(_serve, get_ident()))


def _serve(main_thread: int) -> None:
    # The job's agent then merely gets no answer. An error must not reach the job's stderr.
    with contextlib.suppress(Exception), contextlib.closing(Mailbox(WORKER)) as mailbox:
        jitter, inherited_bytes = Random(), None
        while True:
            if not mailbox.wait(3600):
                continue
            if (received := mailbox.receive()) is None:
                thread.wait(_REST_S)  # A stranger must not keep this thread busy.
                continue
            pid, question = received
            with contextlib.suppress(OSError):
                if question[0] == STACK:
                    switching.wait_a_moment(jitter)
                    mailbox.send(JOB, pid, [*question, _stack(main_thread)])
                elif question[0] == MEMORY:
                    began_s, shared_bytes = thread_time(), _shared_bytes()
                    inherited_bytes = max(inherited_bytes or 0, shared_bytes)
                    copied_bytes, cost_s = inherited_bytes - shared_bytes, thread_time() - began_s
                    mailbox.send(JOB, pid, [MEMORY, copied_bytes, cost_s])


def _stack(main_thread: int) -> stacks.Stack:
    stack = stacks.of_thread(main_thread)
    # Beyond the worker's loop lie the frames of the thread that forked it.
    ends = (depth for depth, frame in enumerate(stack, 1) if frame[2] == "_worker_loop")
    return stack[: next(ends, None if len(stack) == stacks.MAX_DEPTH else 0)]


def _shared_bytes() -> int:
    """Of the memory that the fork left shared. RSS stays level as those pages are copied."""
    with contextlib.closing(Descriptor.of_file("/proc/self/smaps_rollup")) as file:
        rows = [line.split() for line in read(file.number(), 4096).splitlines()]
    kib = {row[0]: int(row[1]) for row in rows if row[-1] == b"kB"}
    return 1024 * max(kib.get(b"Anonymous:", 0) - kib.get(b"Private_Dirty:", 0), 0)
