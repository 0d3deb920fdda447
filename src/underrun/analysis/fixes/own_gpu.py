"""Give the job a GPU of its own."""

from underrun.records.findings import Finding

ADVICE = {
    "contention": "Give the job a GPU of its own: choose a free one with `CUDA_VISIBLE_DEVICES`, "
    "ask the scheduler for a whole GPU, or run the jobs one after the other.",
}


def saved_ratio(finding: Finding) -> float | None:
    """Known only where the job also ran without the neighbour."""
    return finding.measurements.get("lost_ratio")
