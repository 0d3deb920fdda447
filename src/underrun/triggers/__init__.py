"""When a job deserves a capture. Nothing here does I/O or reads a clock."""
