"""The fault run that `docs/measurements.md` describes: PYTHONPATH=tests python benchmarks/soak"""

import argparse
import importlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PARTS = ("churn", "captures", "kills", "disks", "clocks", "pids", "peers", "fuzz")
LAST = "differential"
"""It keeps two cores busy, so it runs after the others. It has no network but loopback."""
UNSHARE = ("unshare", "--map-root-user", "--mount", "--pid", "--mount-proc", "--kill-child")
"""In namespaces of its own a part may mount disks and choose pids, and signals no outsider."""


def run_in_a_child(part, options):
    command = [sys.executable, str(Path(__file__).parent), part, "--here", f"--seed={options.seed}"]
    began = time.monotonic()
    if part == LAST:
        importlib.import_module(f"parts.{part}").prepare(options.short)
        command.insert(0, "--net")
    with subprocess.Popen(
        [*UNSHARE, *command, *["--short"] * options.short],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, "PYTHONOPTIMIZE": ""},  # The checks are assertions.
    ) as child:
        for line in child.stdout:
            print(f"{part:13}{line}", end="", flush=True)
    outcome = "FAILED" if child.returncode else "passed"
    print(f"{part:13}{outcome} in {time.monotonic() - began:.0f} s\n", end="", flush=True)
    return child.returncode == 0


def main():
    known = (*PARTS, LAST)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(known)}")
    parser.add_argument("--short", action="store_true", help="every fault, but few of each")
    parser.add_argument("--seed", type=int, default=0, help="for the random moments and inputs")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(known):
        parser.error(f"there is no part named {min(unknown)}. The parts are {', '.join(known)}")
    if options.here:
        assert os.getpid() == 1, "--here is for a part that is in its namespaces"
        for number in (signal.SIGINT, signal.SIGTERM):  # The namespace's processes end with it.
            signal.signal(number, lambda *_: os._exit(1))
        importlib.import_module(f"parts.{options.parts[0]}").run(options.short, options.seed)
        return
    chosen = options.parts or known
    together = [part for part in chosen if part != LAST]
    with ThreadPoolExecutor(len(PARTS)) as pool:
        passed = list(pool.map(lambda part: run_in_a_child(part, options), together))
    if LAST in chosen:
        passed.append(run_in_a_child(LAST, options))
    print(f"{sum(passed)} of {len(passed)} parts passed")
    sys.exit(0 if all(passed) else 1)


main()
