"""Typed views of a trace and of a recording, which answer what the rules ask."""
