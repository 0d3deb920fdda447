"""Who owns a process, and which job it belongs to."""

from underrun.jobs.peers import identify, owner_of
from underrun.jobs.resolver import CLAIMS, JobResolver

__all__ = ["CLAIMS", "JobResolver", "identify", "owner_of"]
