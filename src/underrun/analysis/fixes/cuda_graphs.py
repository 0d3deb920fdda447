"""Replay many kernels with one launch."""

from underrun.records.findings import Finding

ADVICE = {
    "launch.eager": 'Launch fewer kernels: `torch.compile(model, mode="reduce-overhead")` fuses '
    "them and replays them as CUDA graphs.",
    "launch.compiled": 'The model is compiled already: add `mode="reduce-overhead"` to replay it '
    "as CUDA graphs, and remove graph breaks (`TORCH_LOGS=graph_breaks`).",
    "launch.graphed": "Most kernels run from CUDA graphs already. Bring the code between the "
    "graphs into them.",
}


def applies(finding: Finding) -> bool:
    """Not to the eager runs that a job makes before it captures its graph."""
    return finding.variant == "graphed" or not finding.measurements.get("captures")
