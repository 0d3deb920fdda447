"""Take other work off the training thread."""

ADVICE = {
    "host.code": "Move that work (logging, metrics, file or network calls) off the training "
    "thread, or do it less often.",
    "host.sleep": "The training thread sleeps or waits for a lock there. Remove the wait, or hand "
    "the work that it waits for to a background thread and go on without it.",
}
