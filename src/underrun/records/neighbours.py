"""The other processes on a job's GPUs."""

from underrun.records import Record


class Neighbour(Record, frozen=True):
    gpu: str
