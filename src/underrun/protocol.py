"""Messages between the daemon and its peers."""

STEP_BUCKETS_S = (
    0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 120.0,
)  # fmt: skip
PHASES = ("data", "gc", "checkpoint", "compile", "evaluation")
