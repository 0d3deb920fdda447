"""Resume a loader where it stopped."""

ADVICE = {
    "input.before_steps": "If the job skips batches to resume, save and restore the loader's "
    "position instead, as torchdata's `StatefulDataLoader` does.",
}
