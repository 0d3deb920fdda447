"""Spend less of the training thread on checkpoints."""

ADVICE = {
    "checkpoint": "Save less often, or in the background with "
    "`torch.distributed.checkpoint.async_save`. Write to a local disk, and upload from another "
    "process.",
}
