"""Step all parameters in a few kernels."""

from underrun.records.findings import Finding

_FUSABLE = ("Adam", "AdamW", "SGD")
"""On CUDA, in every torch from 2.4. Adagrad came later."""
ADVICE = dict.fromkeys(
    ("host", "sync", "launch"),
    "The {optimizer} optimizer's step holds {optimizer_ratio:.0%} of this time: {how}.",
)
REPLACES = ("keep_on_gpu", "move_host_work", "remove_syncs")


def applies(finding: Finding) -> bool:
    return "optimizer" in finding.measurements


def blanks(finding: Finding) -> dict[str, object]:
    if finding.measurements["optimizer"] in _FUSABLE:
        return {"how": "build it with `fused=True`"}
    return {"how": "use its fused or `foreach=True` form if it has one, or compile its step"}
