"""One file for each fix, named as its id.

A file's `ADVICE` says when the fix applies and what to do. Its keys are `cause`, `cause.variant` or
the name of a remark, and its blanks are filled from the finding's measurements. It may also have
these functions of a finding: `applies`, a further condition; `blanks`, more to fill in; and
`saved_ratio`, the share of the job's time that the fix should save. `REPLACES` lists the ids of
the fixes that are left out where this one applies.
"""

from collections.abc import Iterator
from importlib import import_module

from underrun.records.findings import Finding

# Among the fixes of one finding, those that are earlier here usually gain more.
IDS = (
    "anomaly_mode_off", "launch_blocking_off", "allocator_cache_on", "vectorize",
    "own_gpu", "release_gpu", "restore_loader_state", "prepare_offline", "parallel_environments",
    "move_to_process", "share_rows", "fewer_workers", "cheaper_sampler",
    "fewer_tensors", "unpin_workers",
    "fused_optimizer", "more_workers", "persistent_workers", "longer_epochs", "more_cores",
    "cheaper_samples", "faster_storage", "cuda_graphs", "larger_batch", "mixed_precision", "tf32",
    "compile", "remove_syncs", "pin_memory", "overlap_copies", "keep_on_gpu", "move_host_work",
    "save_less_often", "collect_less_often", "remove_empty_cache", "fixed_shapes",
    "communicate_less", "balance_ranks", "release_tensors", "check_gpu", "evaluate_less_often",
)  # fmt: skip
_FILES = {name: import_module(f"{__name__}.{name}") for name in IDS}


def applicable(finding: Finding) -> Iterator[tuple[str, float | None]]:
    """The id of each fix that applies, and the share of the job's time that it should save."""
    files = {
        name: file
        for name, file in _FILES.items()
        if _key(name, finding) and (not hasattr(file, "applies") or file.applies(finding))
    }
    for name, file in files.items():
        if not any(name in getattr(other, "REPLACES", ()) for other in files.values()):
            yield name, file.saved_ratio(finding) if hasattr(file, "saved_ratio") else None


def advice(name: str, finding: Finding) -> str:
    file = _FILES[name]
    blanks = file.blanks(finding) if hasattr(file, "blanks") else {}
    return str(file.ADVICE[_key(name, finding)].format_map(finding.measurements | blanks))


def _key(name: str, finding: Finding) -> str | None:
    keys = (f"{finding.cause}.{finding.variant}", finding.rule)
    return next((key for key in keys if key in _FILES[name].ADVICE), None)
