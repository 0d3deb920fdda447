"""How a job is set up, as far as that decides which advice can help it."""

from underrun.records import Record


class JobFacts(Record, frozen=True):
    """What is unknown is `None`."""
