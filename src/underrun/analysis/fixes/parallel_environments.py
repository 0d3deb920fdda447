"""Step several environments at once."""

ADVICE = {
    "host.rollouts": "Step several environments at once in other processes, as "
    "`gymnasium.vector.AsyncVectorEnv` does, and give the policy their observations as one batch.",
}
