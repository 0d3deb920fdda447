"""Spend less of the training thread on choosing samples."""

ADVICE = {"input.sampler": "Compute the sampler's order once, or with array operations."}
