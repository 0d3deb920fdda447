"""The settings' keys, in `schema` and `gateway`, and how they are read from a file."""

from underrun.settings.files import read_token
from underrun.settings.values import Address, parse_duration

__all__ = ["Address", "parse_duration", "read_token"]
