"""Let go of the tensors that the job keeps by mistake."""

ADVICE = {
    "memory_growth": "{kept}",
    "memory_growth.with_workers": "{kept} DataLoader workers also copy, bit by bit, the Python "
    "lists and dicts of a Dataset: keep those in arrays.",
    "memory_growth.evaluation": "{evaluate}",
}
TERMS = {
    "kept": {
        "inference": "Look for a list or a cache that keeps the model's outputs, and call the "
        "model under `torch.inference_mode()`: otherwise each output retains its graph.",
        "": "Look for a list, a cache or a running total that keeps tensors: `total += loss` "
        "retains each step's graph, and `total += loss.item()` does not. A loss that is kept from "
        "validation with gradients on retains its graph too.",
    },
    # These two turn gradients off themselves.
    "evaluate": {
        "trainer": "Look for a callback or a metric that keeps each pass's outputs. Trainer itself "
        "gathers them on the GPU until the pass ends, unless it has `eval_accumulation_steps` in "
        "`TrainingArguments`.",
        "lightning": "Clear any list or metric that keeps validation's outputs, in "
        "`LightningModule.on_validation_epoch_end`.",
        "": "Run evaluation under `torch.no_grad()`, and keep `loss.item()` rather than the "
        "tensor, which holds its whole graph.",
    },
}
