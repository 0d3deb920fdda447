"""Give back a GPU that has nothing to do."""

ADVICE = {"idle": "End the process to give its GPU back."}
