"""Who owns a process, and which job it belongs to."""

from underrun.jobs.peers import identify, owner_of
from underrun.jobs.resolver import JobResolver

__all__ = ["JobResolver", "identify", "owner_of"]
