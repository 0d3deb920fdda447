"""The settings' keys, in `schema` and `gateway`, and how they are read from a file."""

from underrun.settings.files import read_token
from underrun.settings.values import Address

__all__ = ["Address", "read_token"]
