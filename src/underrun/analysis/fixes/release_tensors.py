"""Let go of the tensors that the job keeps by mistake."""

_KEPT = (
    "Look for a list, a cache or a running total that keeps tensors: `total += loss` retains each "
    "step's graph, and `total += loss.item()` does not. A loss that is kept from validation with "
    "gradients on retains its graph too."
)
ADVICE = {
    "memory_growth": _KEPT,
    "memory_growth.with_workers": f"{_KEPT} DataLoader workers also copy, bit by bit, the Python "
    "lists and dicts of a Dataset: keep those in arrays.",
    "memory_growth.evaluation": "Run evaluation under `torch.no_grad()`, and keep `loss.item()` "
    "rather than the tensor, which holds its whole graph.",
}
