"""Errors that a user is meant to read. Each message names the cause and the remedy."""


class UnderrunError(Exception):
    """Something could not be done. The command prints the message and exits with `exit_status`."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        # It travels in JSON and in records, and a path in it may have bytes that are not UTF-8.
        super().__init__(message.encode(errors="replace").decode())


class UsageError(UnderrunError):
    """The command line or the settings are wrong."""

    exit_status = 2


class NoAnswer(UnderrunError):
    """A file system hangs. The same request may succeed later."""
