"""Fuse small kernels."""

ADVICE = {
    "launch.queued": "Fuse small kernels with `torch.compile`.",
    "healthy.unfused": "Most of its work is not matrix products: `torch.compile` may fuse those "
    "kernels.",
}
