"""Charges each second of a trace, and of the history, to one cause."""
