"""Keep a DataLoader's workers from one epoch to the next."""

ADVICE = {
    "input.restart": "Set `persistent_workers=True` in the DataLoader.",
    "input.slow_batch": "If an epoch began there, set `persistent_workers=True`; otherwise raise "
    "`prefetch_factor` to ride out slow samples.",
}
