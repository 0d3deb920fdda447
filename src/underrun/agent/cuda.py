"""What the agent asks of CUDA. Only the training thread may: any other would gain a context."""

from __future__ import annotations

import contextlib
import pickle
from typing import Any

import torch

MEMORY_HISTORY_ENTRIES = 100_000


def version() -> tuple[int, ...]:
    return tuple(int(part) for part in (torch.version.cuda or "0").split(".")[:2])


def devices() -> list[int]:
    """Those on which the process has a context."""
    if not torch.cuda.is_initialized():
        return []
    return [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]


def capturing_a_graph() -> bool:
    return torch.cuda.is_initialized() and bool(torch.cuda.is_current_stream_capturing())


def synchronize() -> None:
    for device in devices():
        torch.cuda.synchronize(device)


def nudge() -> None:
    """Makes a CUDA call that changes nothing and waits for nothing."""
    if not capturing_a_graph():
        for device in devices()[:1]:
            with contextlib.suppress(RuntimeError):  # The job's own next call will report it.
                torch.cuda.default_stream(device).query()


def usage() -> dict[str, Any]:
    """The GPUs that hold the process's tensors, and its memory there. Never waits for a GPU."""
    uuids, allocated, reserved = [], 0, 0
    for device in devices():
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        if held := stats["reserved_bytes"]["all"]["current"]:  # Else it is a stray context.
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


class MemoryHistory:
    """Records where CUDA memory is allocated, unless the job does so itself."""

    def __init__(self) -> None:
        self._ours = not getattr(torch._C, "_cuda_isHistoryEnabled", lambda: True)()
        if self._ours:
            torch.cuda.memory._record_memory_history(
                stacks="python", max_entries=MEMORY_HISTORY_ENTRIES
            )

    def finish(self) -> bytes:
        """A snapshot for PyTorch's memory viewer."""
        try:
            return pickle.dumps(torch.cuda.memory._snapshot())
        finally:
            if self._ours:
                torch.cuda.memory._record_memory_history(enabled=None)
