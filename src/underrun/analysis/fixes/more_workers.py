"""Load batches in more processes."""

import math

from underrun.records.findings import Finding

_MOST_TIMES = 16
ADVICE = {
    "input.no_workers": "Set `num_workers={needed}` or more, with `persistent_workers=True`.",
    "input.too_few_workers": "Raise `num_workers` to {needed}, or as far as the job's cores allow.",
    "input.slow_workers": "If the job has idle CPU cores, raise `num_workers`.",
    "input.no_loader": "Prepare batches ahead of the loop: move this work into the Dataset of a "
    "DataLoader with `num_workers` above 0, or do it once, offline.",
}


def blanks(finding: Finding) -> dict[str, object]:
    """Together the workers must load a batch in the time of the rest of a step."""
    m = finding.measurements
    rest = max(1 - m.get("wait_ratio", 0), 1 / _MOST_TIMES)
    return {"needed": math.ceil(max(m.get("workers", 0), 1) / rest)}


def saved_ratio(finding: Finding) -> float | None:
    """Workers that only sleep need no cores, so enough of them hide all of the wait."""
    return finding.ratio if finding.measurements.get("blocked") else None
