"""Finds out how the job is set up: the fields of `records.facts.JobFacts`."""

from __future__ import annotations

from typing import Any


def note_optimizer(optimizer: object) -> None:
    """Called on the training thread, in the first steps and then about once a second."""


def gather() -> dict[str, Any]:
    """Called on the agent's thread."""
    return {}
