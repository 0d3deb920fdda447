"""What the agent asks of CUDA. Only the training thread may: any other would gain a context."""

from __future__ import annotations

from os import getpid
from pickle import dumps
from time import perf_counter, sleep
from typing import Any

import torch
from torch.cuda import is_initialized

from .failures import raised_by_the_job

MEMORY_HISTORY_ENTRIES = 100_000
MIN_GAP_S = 1.0
TEARDOWN_S = 0.25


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


def synchronize() -> None:
    for device in devices():
        torch.cuda.synchronize(device)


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


class Cupti:
    """After a GPU trace, CUPTI is torn down in the background, during the job's next CUDA call."""

    def __init__(self) -> None:
        self._stopped_at = float("-inf")
        self._tearing_down = False

    def note_stop(self, teardown: bool) -> None:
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
