"""Captures for the store's tests."""

from msgspec.structs import replace

from underrun.records.captures import Capture
from underrun.records.jobs import Job

NOW = 1_800_000_000.0
DAY = 86400
UNLIMITED = 10**12


def capture(number, owner="uid:70001", state="done", age_s=0):
    job = Job("job", "process", owner)
    created_at = NOW - age_s + number
    return Capture(
        f"20261225-031902-{number:04}", "manual", state, "asked", created_at, job, (1,), "n"
    )


def add(store, record, size=0):
    store.save(replace(record, state="recording"))
    store.write(record.id, "trace", b"x" * size)
    store.save(record)
    return record


def numbers(store, **filters):
    return [int(record.id[-4:]) for record in store.list(**filters)]
