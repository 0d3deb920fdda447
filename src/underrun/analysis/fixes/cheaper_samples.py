"""Do less work for each sample while training."""

_VARIANTS = ("slow_workers", "too_few_workers", "throttled", "no_core", "all_cores")
ADVICE = {
    f"input.{variant}": "Make samples cheaper: decode, resize and tokenize ahead of time."
    for variant in _VARIANTS
}
