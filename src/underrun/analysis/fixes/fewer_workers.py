"""Load batches in fewer processes, where handing them over costs more than loading them."""

ADVICE = {"input.handover": "Set `num_workers=0`."}
