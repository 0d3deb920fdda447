"""The metrics, each stated once, and their rendering from a snapshot."""
