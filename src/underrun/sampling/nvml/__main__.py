"""Starts the sampling process, whose standard input is a socket to the daemon.

Usage: python -m underrun.sampling.nvml PARENT_PID
"""

import contextlib
import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1
_NO_DRIVER = (
    b'{"error": "No NVIDIA driver: libnvidia-ml.so.1 cannot be loaded. If this machine has GPUs,'
    b' install the driver, or give the container access to it."}\n'
)


def main(parent_pid: int) -> None:
    # A stuck call would never see its input close, so the kernel must end us with the daemon.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        return
    # Answers go back over the socket, clear of whatever the driver prints.
    with open(0, "rb") as requests, open(0, "wb", closefd=False) as answers:
        requests.peek()  # An answer given before the first request could be lost.
        try:
            ctypes.CDLL("libnvidia-ml.so.1")
        except OSError:
            answers.write(_NO_DRIVER)
            return
        # Imported late: it is most of the cost of a start, and without a driver starts recur.
        from underrun.sampling.nvml.child import serve

        serve(requests, answers)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):  # The daemon was killed, a moment before us.
        main(int(sys.argv[1]))
