"""Reads GPUs, the host and processes. A reading that fails costs only its own fields."""
