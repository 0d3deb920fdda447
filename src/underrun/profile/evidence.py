"""Makes one capture of a whole run: each process's history at its exit, and its latest trace."""

import contextlib
import time
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from underrun import stored
from underrun.errors import UnderrunError
from underrun.monitor.captures import new_capture
from underrun.monitor.core import Monitor
from underrun.profile.watcher import Watcher, is_news
from underrun.records.captures import CONTEXT_FILE, Capture, CapturedProcess
from underrun.records.jobs import Job, whole_job
from underrun.records.recording import NodeContext, Recording
from underrun.store.layout import Layout

WINDOW_S = 600.0
"""The verdict covers the steps of this long before the end."""
MAX_OTHERS = 8
EXITS = "exits"
"""The directory in which agents leave their histories."""


class Evidence(NamedTuple):
    """A capture, and its files by name."""

    capture: Capture
    files: dict[str, Path | bytes]


class _Part(NamedTuple):
    """What is known of one process."""

    process: CapturedProcess
    recording: Recording
    files: dict[str, Path]


def gather(monitor: Monitor, watcher: Watcher, ending: str, failed: bool) -> list[Evidence]:
    """The capture to show first, then those of processes beside it and of faults that passed."""
    layout = Layout(monitor.settings.data_dir)
    parts = _parts(watcher, layout, monitor.settings.data_dir / EXITS)
    if not parts and watcher.have_stepped:
        raise UnderrunError("the job ended before it could be captured. Let it run for longer.")
    # A launcher that restarts its ranks gives several processes for each.
    ranks = {p.recording.rank: p for p in parts if (p.recording.world_size or 1) > 1}
    groups = [[part] for part in parts if (part.recording.world_size or 1) == 1]
    groups += [[ranks[rank] for rank in sorted(ranks, key=lambda r: r or 0)]] if ranks else []
    groups.sort(key=lambda group: (len(group), group[0].recording.step_count), reverse=True)
    runs = [_of_run(monitor, watcher, group, ending) for group in groups[:MAX_OTHERS]]
    news = [_as_stored(capture, layout) for capture in watcher.captures if is_news(capture)]
    if failed and watcher.is_stalled() and news and news[-1].capture.trigger == "hang":
        runs.insert(0, news.pop())
    return runs + news[-MAX_OTHERS:]


def _parts(watcher: Watcher, layout: Layout, exits: Path) -> list[_Part]:
    """In the order in which they were last heard from."""
    traced: dict[int, CapturedProcess] = {}
    files: dict[int, dict[str, Path]] = {}
    for capture in watcher.captures:
        for process in capture.processes:
            for kind, name in process.files.items():
                files.setdefault(process.pid, {})[kind] = layout.directory(capture.id) / name
            if "trace" in process.files or "trace" not in files.get(process.pid, ()):
                traced[process.pid] = process
    for path in exits.glob("*.recording.json.gz"):
        files.setdefault(int(path.name.partition(".")[0]), {})["recording"] = path
    parts = []
    for pid, own in files.items():
        with contextlib.suppress(UnderrunError, KeyError):  # It was killed as it wrote.
            recording = stored.decode(own["recording"].name, own["recording"], Recording)
            known = watcher.processes.get(pid)
            process = replace(
                traced.get(pid, CapturedProcess(pid)),
                rank=recording.rank,
                gpus=known.gpus if known else (),
                files={kind: path.name for kind, path in own.items()},
            )
            parts.append(_Part(process, recording, own))
    return sorted(parts, key=lambda part: part.recording.taken_at)


def _of_run(monitor: Monitor, watcher: Watcher, parts: list[_Part], ending: str) -> Evidence:
    pids = tuple(part.process.pid for part in parts)
    seen = [watcher.processes[pid] for pid in pids if pid in watcher.processes]
    job = whole_job([process.job for process in seen] or [Job("unnamed", "process", "unknown")])
    capture = replace(
        new_capture(None, "manual", f"underrun profile. {ending}", job, pids),
        created_at=min(time.time(), max(part.recording.taken_at for part in parts)),
        processes=tuple(part.process for part in parts),
    )
    context = monitor.node.context(seen, NodeContext(window_s=WINDOW_S))
    files: dict[str, Path | bytes] = {CONTEXT_FILE: stored.encode(context)}
    files |= {path.name: path for part in parts for path in part.files.values()}
    return Evidence(capture, files)


def _as_stored(capture: Capture, layout: Layout) -> Evidence:
    names = [CONTEXT_FILE, *(name for p in capture.processes for name in p.files.values())]
    return Evidence(capture, {name: layout.directory(capture.id) / name for name in names})
