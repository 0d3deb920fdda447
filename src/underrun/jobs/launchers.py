"""Jobs that no scheduler knows of. The id is the user's name and a digest of what sets it apart."""

import hashlib
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from underrun.jobs.proc import ProcessInfo, ancestors, command, read
from underrun.jobs.users import user_name, user_tag
from underrun.records.jobs import Job, Peer

_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed"}
_LAUNCHER_ARGUMENTS = 4
"""A launcher's name follows at most the interpreter, an option and `-m`."""
_RENDEZVOUS = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")
_LOOPBACK = re.compile(r"localhost|127\.[0-9.]+|\[?::1\]?")


def launched_job(proc: Path, peer: Peer, process: ProcessInfo, claims: Mapping[str, str]) -> Job:
    if _spans_nodes(claims):
        # Nodes have only the rendezvous in common. On loopback it is this host's or container's.
        loopback = _LOOPBACK.fullmatch(claims["MASTER_ADDR"])
        where = (socket.gethostname(), peer.owner) if loopback else ""
        return _job(peer, "launcher", where, *(claims.get(name) for name in _RENDEZVOUS))
    if run_id := claims.get("UNDERRUN_RUN_ID"):
        return _job(peer, "launcher", peer.owner, run_id)
    first = _first_process(proc, process, elastic="TORCHELASTIC_RUN_ID" in claims)
    boot = (socket.gethostname(), read(proc / "sys/kernel/random/boot_id"))
    kind: Literal["launcher", "process"] = "process" if first == process else "launcher"
    return _job(peer, kind, peer.owner, *boot, first.stat.pid, first.stat.start_ticks)


def _job(peer: Peer, kind: Literal["launcher", "process"], *identity: object) -> Job:
    digest = hashlib.blake2s(ascii(identity).encode(), digest_size=4).hexdigest()
    return Job(f"{user_tag(peer.uid)}-{digest}", kind, peer.owner, user=user_name(peer.uid))


def _spans_nodes(claims: Mapping[str, str]) -> bool:
    """Ranks that were started by hand do not say how many are local, so they may."""
    try:
        local = int(claims.get("LOCAL_WORLD_SIZE", 1))
        return "MASTER_ADDR" in claims and int(claims["WORLD_SIZE"]) > local
    except (KeyError, ValueError):
        return False


def _first_process(proc: Path, process: ProcessInfo, elastic: bool) -> ProcessInfo:
    """The launcher above a process, or the one that it is a `multiprocessing` child of."""
    parents = [parent for parent in ancestors(proc, process) if parent.uids[0] == process.uids[0]]
    commands = {member: command(proc, member.stat.pid) for member in (process, *parents)}
    for parent in parents:
        if _LAUNCHERS.intersection(map(os.path.basename, commands[parent][:_LAUNCHER_ARGUMENTS])):
            return parent
    for parent in parents:
        if parent.stat.pid != process.stat.parent:
            break
        if not _is_multiprocessing_child(commands[process], commands[parent]):
            # Other programs, such as `accelerate launch`, start ranks with torchrun's library.
            return parent if elastic else process
        process = parent
    return process


def _is_multiprocessing_child(arguments: list[str], parent_arguments: list[str]) -> bool:
    forked = any(arguments) and arguments == parent_arguments
    return forked or any(argument.startswith("from multiprocessing.") for argument in arguments)
