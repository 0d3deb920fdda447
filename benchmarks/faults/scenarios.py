"""What a job is, and the verdict that it deserves."""

import re
from pathlib import Path
from typing import NamedTuple

JOBS = Path(__file__).with_name("jobs")
UNTIMED = ("hang", "memory_growth")
"""Faults that leave no pace to compare."""


class Run(NamedTuple):
    """One form of a job. Jobs whose fixed forms are equal share that run."""

    name: str
    script: str
    arguments: tuple[str, ...]
    ranks: int = 1
    cores: int = 1
    daemon: bool = False
    """A daemon's triggers must notice its fault. The others run under `underrun profile`."""
    hangs: bool = False


class Scenario(NamedTuple):
    group: str
    found: Run
    fixed: Run
    """Also its healthy twin."""
    causes: tuple[str, ...]
    """Any of these is right."""
    mark: str
    phase: str | None = None
    """`None` where it is not scored."""
    rank: int | None = None
    slow_start: bool = False

    @property
    def lines(self):
        """Those that a right verdict may name, each as its file's name and its number."""
        return {
            (path.name, number)
            for path in JOBS.glob("*.py")
            for number, line in enumerate(path.read_text().splitlines(), 1)
            if (marks := re.search(r"# fault: (.*)", line)) and self.mark in marks[1].split()
        }
