"""Give the job a GPU of its own."""

ADVICE = {"contention": "Give each job a GPU of its own."}
