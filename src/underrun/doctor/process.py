"""Why a process is not registered."""

import os
import re
from pathlib import Path

import psutil

from underrun.doctor import Check
from underrun.protocol import BOOTSTRAP_SUFFIX
from underrun.records.status import Status

_CALL_REGISTER = "or call `underrun.register()` in the script"
_ISOLATING_FLAGS = {"I": "PYTHONPATH", "E": "PYTHONPATH", "S": "sitecustomize"}
"""Python's flags that keep the agent out, with what each ignores."""
_OLD_PYTHON = re.compile(r"python(2\.\d+|3\.[0-8])(?!\d)")


def check_process(pid: int, socket: Path, status: Status | None) -> Check:
    jobs = status.jobs if status else ()
    registered = {p.pid: (job.job.id, p.state) for job in jobs for p in job.processes}
    if pid in registered:
        job, state = registered[pid]
        return Check("process", "ok", f"Process {pid} is registered in job {job}, and is {state}.")
    try:
        finding, remedy = _diagnose(psutil.Process(pid), socket, set(registered), bool(status))
    except psutil.NoSuchProcess:
        finding, remedy = "there is no such process", "Use the pid as the host sees it."
    except psutil.AccessDenied:
        finding, remedy = "it is another user's", "Run `underrun doctor` as that user, or as root."
        if os.geteuid() == 0:
            finding = "the reason is unknown, as root without CAP_SYS_PTRACE may not look into it"
            remedy = "Run `underrun doctor` on the host, or set the chart's `daemon.ptrace`."
    return Check("process", "failed", f"Process {pid} is not registered: {finding}.", remedy)


def _diagnose(
    process: psutil.Process, socket: Path, registered: set[int], daemon_answers: bool
) -> tuple[str, str]:
    """The reason and the remedy."""
    environment = process.environ()
    mapped = {os.path.basename(region.path) for region in process.memory_maps()}
    if ranks := sorted(registered & {child.pid for child in process.children(recursive=True)}):
        return "it is a launcher", f"Use one of these instead: {', '.join(map(str, ranks))}."
    if not any(name.startswith(("python", "libpython")) for name in mapped):
        return "it is not a Python process", "Name the process that trains."
    if environment.get("UNDERRUN_DISABLE", "") not in ("", "0"):
        return "UNDERRUN_DISABLE is set in it", "Unset that, and start the job again."
    if flag := _isolating_flag(process.cmdline()):
        return f"`python -{flag}` ignores {_ISOLATING_FLAGS[flag]}", f"Drop it, {_CALL_REGISTER}."
    if problem := _bootstrap_problem(process, environment, socket):
        return problem
    if old := _OLD_PYTHON.search(" ".join(mapped)):
        return f"it runs Python {old[1]}", "The agent needs Python 3.9 or newer."
    if process.ppid() in registered:
        return "it is a worker of a registered process", f"Use its parent, {process.ppid()}."
    if not any(name.startswith("libtorch") for name in mapped):
        return "it has not imported torch", "It registers at its first training step."
    if not daemon_answers:
        return "no daemon answers", "Start one with `underrun serve`. The job then registers."
    remedy = "Wait for its first step. In a loop with no optimizer, call `underrun.step()`."
    return "no optimizer has stepped in it yet", remedy


def _bootstrap_problem(
    process: psutil.Process, environment: dict[str, str], socket: Path
) -> tuple[str, str] | None:
    entries = [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]
    root, cwd = Path(f"/proc/{process.pid}/root"), Path(process.cwd())
    inside = {entry: root / (cwd / entry).relative_to("/") for entry in entries}
    ours = next((entry for entry in entries if os.path.exists(inside[entry] / "_underrun")), None)
    if ours is None:
        if named := [entry for entry in entries if entry.endswith(f".sock{BOOTSTRAP_SUFFIX}")]:
            return f"it cannot see {named[0]}", f"Mount {socket.parent} into its container."
        if "UNDERRUN_RUN_ID" in environment or (entries and _parent_is_enrolled(process)):
            remedy = "Add to it instead: PYTHONPATH=$PYTHONPATH:DIR."
            return "its PYTHONPATH was overwritten after underrun set it", remedy
        return (
            "its PYTHONPATH lacks the agent, and it has not stepped since any `register()`",
            f"Start it with `underrun run --`, {_CALL_REGISTER}.",
        )
    for entry in entries[: entries.index(ours)]:
        if os.path.exists(inside[entry] / "sitecustomize.py"):
            remedy = f"Put {ours} first in PYTHONPATH. It runs the other sitecustomize too."
            return f"{entry}/sitecustomize.py hides the agent's", remedy
    wanted = environment.get("UNDERRUN_SOCKET")
    if not wanted and ours.endswith(BOOTSTRAP_SUFFIX):
        wanted = ours.removesuffix(BOOTSTRAP_SUFFIX)
    if wanted and not _same_file(root / (cwd / wanted).relative_to("/"), socket):
        return f"it looks for a daemon at {wanted}", f"Ask that one, or point it at {socket}."
    return None


def _parent_is_enrolled(process: psutil.Process) -> bool:
    try:
        paths = psutil.Process(process.ppid()).environ().get("PYTHONPATH", "").split(os.pathsep)
    except psutil.Error:
        return False
    return any(os.path.exists(Path(path, "_underrun")) for path in paths if path)


def _isolating_flag(command: list[str]) -> str | None:
    arguments = iter(command[1:])
    for argument in arguments:
        if not argument.startswith("-"):
            break
        for position, flag in enumerate("" if argument.startswith("--") else argument[1:], 2):
            if flag in _ISOLATING_FLAGS:
                return flag
            if flag in "cm":
                return None
            if flag in "WX":  # These take a value.
                if position == len(argument):
                    next(arguments, None)
                break
    return None


def _same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return one.parts[4:] == other.absolute().parts[1:]  # Past /proc/PID/root.
