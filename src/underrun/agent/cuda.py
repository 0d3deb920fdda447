"""What the agent asks of CUDA. Only the training thread may: any other would gain a context."""

from __future__ import annotations

from os import environ, getpid
from pickle import dumps
from time import perf_counter, sleep
from typing import Any

import torch
from torch.cuda import is_initialized

from .failures import raised_by_the_job

MEMORY_HISTORY_ENTRIES = 100_000
MIN_GAP_S = 1.0
TEARDOWN_S = 0.25
TRACES_GRAPHS_SINCE = (13, 0)
"""Older releases of CUPTI are reported to crash on CUDA graphs, or were never tried."""


def version() -> tuple[int, ...]:
    return tuple(int(part) for part in (torch.version.cuda or "0").split(".")[:2])


def is_in_use() -> bool:
    return bool(is_initialized())


def devices() -> list[int]:
    """Those on which the process has a context."""
    if not is_initialized():
        return []
    return [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]


def capturing_a_graph() -> bool:
    return is_initialized() and bool(torch.cuda.is_current_stream_capturing())


def synchronize() -> float:
    """Returns how long it waited."""
    began = perf_counter()
    for device in devices():
        torch.cuda.synchronize(device)
    return perf_counter() - began


def job_asks_for_teardown() -> bool:
    return environ.get("TEARDOWN_CUPTI") == "1"


def _nudge() -> None:
    """Makes a CUDA call that changes nothing and waits for nothing."""
    if not capturing_a_graph():
        for device in devices()[:1]:
            torch.cuda.default_stream(device).query()


def usage() -> dict[str, Any]:
    """The GPUs that hold the process's tensors, and its memory there. Never waits for a GPU."""
    uuids, allocated, reserved = [], 0, 0
    for device in devices():
        stats = _memory_stats(device)
        # A context that holds no memory is a stray one.
        if held := stats and stats["reserved_bytes"]["all"]["current"]:
            reserved += held
            allocated += stats["allocated_bytes"]["all"]["current"]
            uuids.append(getattr(torch.cuda.get_device_properties(device), "uuid", None))
    if not reserved:
        return {}
    return {
        "gpus": [str(uuid) for uuid in uuids if uuid],
        "gpu_allocated_bytes": allocated,
        "gpu_reserved_bytes": reserved,
    }


def _memory_stats(device: int) -> Any:
    try:
        return torch.cuda.memory_stats_as_nested_dict(device)
    except RuntimeError as error:  # Other allocators keep none.
        if raised_by_the_job(error):
            raise
        return None


class MemoryHistory:
    """Records where CUDA memory is allocated, unless the job does so itself."""

    def __init__(self) -> None:
        self._ours = not getattr(torch._C, "_cuda_isHistoryEnabled", lambda: True)()
        self._pid = getpid()
        """A forked child undoes its parent's hooks too, and must not call CUDA for that."""

    def start(self) -> None:
        if self._ours:
            torch.cuda.memory._record_memory_history(
                stacks="python", max_entries=MEMORY_HISTORY_ENTRIES
            )

    def snapshot(self) -> bytes:
        """For PyTorch's memory viewer."""
        return dumps(torch.cuda.memory._snapshot()) if getpid() == self._pid else b""

    def leave_to_the_job(self, *_: object) -> None:
        self._ours = False

    def stop(self) -> None:
        if self._ours and getpid() == self._pid:
            torch.cuda.memory._record_memory_history(enabled=None)


class Graphs:
    """The job's use of CUDA graphs. Such a job is traced on the GPU only with CUPTI left attached.

    After a teardown, most traces lack some of a graph's kernels.
    """

    def __init__(self) -> None:
        self.in_use = False
        self.capturing: dict[int, bool] = {}
        """By thread, whether its capture of one has begun, or still waits for a trace to stop."""

    def allow_a_wait(self) -> bool:
        """A wait for the device would break a capture that is under way on any thread."""
        return True not in list(self.capturing.values())

    def why_host_only(self) -> str | None:
        if self.in_use and version() < TRACES_GRAPHS_SINCE:
            return "tracing CUDA graphs on the GPU can crash a job before CUDA 13"
        if self.in_use and job_asks_for_teardown():
            return "TEARDOWN_CUPTI=1 loses the kernels of CUDA graphs"
        return None


class Cupti:
    """After a GPU trace, CUPTI is torn down in the background, during the job's next CUDA call."""

    def __init__(self) -> None:
        self._stopped_at = float("-inf")
        self._tearing_down = False

    def note_stop(self, teardown: bool) -> None:
        if teardown or job_asks_for_teardown():
            self._stopped_at, self._tearing_down = perf_counter(), teardown

    def is_at_rest(self) -> bool:
        """A start that followed at once would race with the teardown."""
        return perf_counter() >= self._stopped_at + MIN_GAP_S

    def finish_teardown(self) -> None:
        """A job that exited before its next CUDA call would hang."""
        if self._tearing_down:
            self._tearing_down = False
            sleep(max(self._stopped_at + TEARDOWN_S - perf_counter(), 0))
            _nudge()
            sleep(TEARDOWN_S / 5)
