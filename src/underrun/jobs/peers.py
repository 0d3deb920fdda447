"""Whose a process is, and whether it administers the daemon, as the kernel tells it."""

import os
from itertools import takewhile
from pathlib import Path

from underrun.errors import UnderrunError
from underrun.jobs.cgroups import Placement, placement
from underrun.jobs.proc import ProcessInfo, ancestors, process
from underrun.procfs import PROC
from underrun.records.jobs import Peer


def identify(pid: int, uid: int | None, proc: Path = PROC) -> Peer:
    """The peer that `SO_PEERCRED` names. Raises `UnderrunError` if it cannot be seen."""
    found, place = locate(proc, pid)
    uid = found.uids[0] if uid is None else uid
    if uid not in found.uids:  # It exited, and its pid went to another user's process.
        raise _gone(pid)
    privileged = uid in (0, os.geteuid())
    own = process(proc, "self")
    own_depth = own.namespace_depth if own else 0
    if place.pod:
        owner = f"pod:{place.pod}"
    elif place.container:
        owner = f"container:{place.container}"
    elif privileged and (found.namespace_depth > own_depth or place.rootless_container):
        # As `uid:0` it would see the jobs of root on the host, and of root in other namespaces.
        owner = f"container:{_namespace_name(proc, found, own_depth)}"
    else:
        owner = f"uid:{uid}"
    administrator = privileged and owner == f"uid:{uid}"
    return Peer(pid, uid, found.stat.start_ticks, owner=owner, administrator=administrator)


def owner_of(pid: int, proc: Path = PROC) -> Peer:
    """For a process that never connected, such as one that NVML lists."""
    return identify(pid, None, proc)


def locate(proc: Path, pid: int, start_ticks: int | None = None) -> tuple[ProcessInfo, Placement]:
    if pid == 0:
        # It could be on the host or in anybody's container, so no owner is safe to give it.
        raise UnderrunError(
            "The daemon cannot see this process, which is outside its PID namespace. Start the "
            "daemon in the host's: `--pid=host` for Docker, `hostPID: true` for Kubernetes."
        )
    before, place, found = process(proc, pid), placement(proc, pid), process(proc, pid)
    if not (before and place and found) or before.stat.start_ticks != found.stat.start_ticks:
        raise _gone(pid)
    if start_ticks not in (None, found.stat.start_ticks):
        raise _gone(pid)
    return found, place


def _namespace_name(proc: Path, member: ProcessInfo, own_depth: int) -> str:
    """Named after its first process, since its inode is hidden from other users, and reused."""
    inside = takewhile(lambda parent: parent.namespace_depth > own_depth, ancestors(proc, member))
    first = [member, *inside][-1]
    return f"{first.stat.pid}-{first.stat.start_ticks}"


def _gone(pid: int) -> UnderrunError:
    return UnderrunError(
        f"Process {pid} has exited, or /proc hides it from the daemon. If it still runs, "
        "check the `hidepid` option of /proc and the unit's `ProtectProc`."
    )
