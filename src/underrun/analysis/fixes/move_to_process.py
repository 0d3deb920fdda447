"""Take Python work that holds the GIL out of the process."""

ADVICE = {"host.gil": "Move that thread's work to another process."}
