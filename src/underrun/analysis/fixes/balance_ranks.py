"""Give every rank as much to compute."""

ADVICE = {
    "straggler.unexplained": "Check whether it gets larger batches or longer sequences than the "
    "others, and balance them. If it does not, check its device for throttling or for another "
    "process.",
}
