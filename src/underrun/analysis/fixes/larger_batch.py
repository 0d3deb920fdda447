"""Spread each step's fixed costs over more work."""

ADVICE = {
    "launch": "Use a larger batch, so that each kernel does more.",
    "launch.queued": "The host keeps up, but the kernels are too small. Use a larger batch.",
    "small_batch": "There is room for a larger batch, which spreads each step's fixed costs over "
    "more work.",
}
