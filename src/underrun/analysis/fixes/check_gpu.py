"""Have the GPU's cooling or power looked at."""

ADVICE = {
    "slow_clocks": "For heat, have the node's cooling checked, or move the job to another GPU. "
    "For power, have its supply checked, and compare the limit with its default: `nvidia-smi -q "
    "-d POWER`.",
}
