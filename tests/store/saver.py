"""Stores captures until it is killed, and prints the id of each one that must outlast that."""

import itertools
import os
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from underrun.records.captures import Capture
from underrun.records.jobs import Job
from underrun.store import Store

store = Store(Path(sys.argv[1]))
job = Job("job", "process", "uid:0")
for number in itertools.count():
    capture_id = f"20261225-{int(sys.argv[2]):06}-{number}"
    kept = number % 4 == 0  # The others are born expired, so that kills also land in removals.
    created_at = time.time() if kept else 0
    capture = Capture(capture_id, "manual", "recording", "asked", created_at, job, (1,), "node")
    store.save(capture)
    store.write(capture_id, "trace", capture_id.encode() * 1000)
    store.save(replace(capture, state="done"))
    if kept:
        os.write(sys.stdout.fileno(), f"{capture_id}\n".encode())
    store.prune(10**12, 86400, 1, time.time())
