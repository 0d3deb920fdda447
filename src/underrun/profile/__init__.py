"""`underrun profile`: the monitor, run around one job with no daemon."""
