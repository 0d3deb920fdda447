"""Simulated processes, which write the evidence that an agent and a daemon would."""

import gzip
import random
import shutil
import struct
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from underrun.analysis.capture import analyze_capture
from underrun.protocol import STEP_COLUMNS
from underrun.records.captures import CONTEXT_FILE, Capture, CapturedProcess
from underrun.records.jobs import Job
from underrun.records.recording import (
    Frame,
    GpuPoint,
    Loader,
    NodeContext,
    ProcessPoint,
    Recording,
    StackSample,
    Thread,
)
from underrun.records.samples import GpuSample, ProcessUsage

TRACES = Path(__file__).parents[1] / "fixtures" / "traces"
EPOCH_S = 1_800_000_000.0
STEP_S = 0.02
GIB = 2**30
MODULE = "torch/nn/modules/module.py:9:_call_impl"
FORWARD = f"torch/nn/modules/linear.py:9:forward {MODULE} model.py:5:forward {MODULE}"
BACKWARD = "torch/autograd/graph.py:9:_engine_run_backward train.py:21:main"
LOADER = "torch/utils/data/dataloader.py:9:__next__ train.py:19:main"


class Process:
    """A stack is `file:line:function` words, innermost first. A file in a folder is a library's."""

    def __init__(self, rank=None, world_size=None, trace=None, workers=0, persistent=False):
        self.rank, self.world_size, self.trace = rank, world_size, trace
        self.pid = 100 + (rank or 0)
        self.now = self.sampled_at = self.step_began_at = 10.0
        self.stacks, self.sites, self.rows, self.samples, self.spent = {}, {}, [], [], {}
        self.threads = {"MainThread": BACKWARD}
        self.loader = Loader(
            "Images", workers, False, self._index(LOADER), 1, 1, 1.0, 8, persistent
        )
        self.usage = lambda at: ProcessUsage(cpu_seconds=at)
        self.gpu = None
        """A function of time to (utilization, bytes in use, reasons for a slowdown)."""
        self.silent = None
        self._random = random.Random(self.pid)

    def spend(self, seconds, stack, phase=None, restart=False):
        if phase in ("checkpoint", "compile"):
            self.sites[phase] = self._index(stack)
        for column in filter(None, (phase, "restart" if restart else None)):
            self.spent[column] = self.spent.get(column, 0) + seconds
        self.now += seconds
        while self.sampled_at + 0.2 < self.now:
            weight_s = self._random.uniform(0.1, 0.3)
            due_at, self.sampled_at = self.sampled_at + 0.2, self.sampled_at + weight_s
            seen = None if phase == "gc" else phase
            self.samples.append(StackSample(due_at, weight_s, self._index(stack), seen))

    def train(self, steps, stall=None, every=1, scale=1):
        """`stall` is the arguments of `spend`."""
        for step in range(1, steps + 1):
            step_s = STEP_S * scale * self._random.uniform(0.7, 1.3)
            self.spend(0.35 * step_s, f"{FORWARD} train.py:20:main")
            self.spend(0.6 * step_s, BACKWARD)
            self.spend(0.05 * step_s, "train.py:23:main")
            if stall and step % every == 0:
                self.spend(*stall)
            duration = self.now - self.step_began_at - self.spent.get("evaluation", 0)
            row = {"ended_at": self.now, "duration": duration, **self.spent}
            self.rows.append([row.get(column, 0) for column in STEP_COLUMNS])
            self.step_began_at, self.spent = self.now, {}
        return self

    def hang(self, stack, phase=None):
        self.spend(300, stack, phase)
        self.threads["MainThread"] = stack
        return self

    def recording(self):
        threads = [Thread(n, n == "MainThread", self._index(s)) for n, s in self.threads.items()]
        words = list(dict.fromkeys(word for stack in self.stacks for word in stack.split()))
        return Recording(
            taken_at=EPOCH_S + self.now,
            now_s=self.now,
            frames=tuple(map(_frame, words)),
            stacks=tuple(tuple(map(words.index, stack.split())) for stack in self.stacks),
            threads=tuple(threads),
            samples=tuple(self.samples),
            step_count=len(self.rows),
            steps=b"".join(struct.pack(f"<{len(row)}d", *row) for row in self.rows),
            step_age_s=self.now - self.step_began_at,
            stalled_s=self.now - self.step_began_at,
            loaders=(self.loader,),
            sites=self.sites,
            rank=self.rank,
            world_size=self.world_size,
        )

    def _index(self, stack):
        return self.stacks.setdefault(stack, len(self.stacks))


def _frame(word):
    file, line, function = word.split(":")
    library = "/" in file
    return Frame(f"/env/site-packages/{file}" if library else file, int(line), function, library)


class Directory:
    """Stores a capture of some processes, and analyses it."""

    def __init__(self, path):
        self.path = path

    def __call__(self, *processes, **options):
        return analyze_capture(self.store(*processes, **options), self.path)

    def store(self, *processes, trigger="slowdown", window_s=30.0, **facts):
        context = NodeContext(
            window_s=None if trigger in ("manual", "memory_growth") else window_s,
            baseline_step_s=STEP_S,
            gpus=tuple(
                GpuSample(0, f"GPU-{p.pid}", memory_total_bytes=80 * GIB) for p in processes
            ),
            gpu_history={
                f"GPU-{p.pid}": tuple(GpuPoint(EPOCH_S + at, *p.gpu(at)) for at in _seconds(p))
                for p in processes
                if p.gpu
            },
            process_history={
                p.pid: tuple(
                    ProcessPoint(EPOCH_S + at, p.usage(at), p.gpu and p.gpu(at)[1])
                    for at in _seconds(p)
                )
                for p in processes
            },
            silent={p.pid: p.silent for p in processes if p.silent},
        )
        self.write(CONTEXT_FILE, replace(context, **facts))
        return Capture(
            *("c-1", trigger, "recording", "why", EPOCH_S + max(p.now for p in processes)),
            *(Job("j", "process", "uid:0"), tuple(p.pid for p in processes), "node"),
            processes=tuple(map(self._gift, processes)),
        )

    def write(self, name, record):
        (self.path / name).write_bytes(gzip.compress(msgspec.json.encode(record), 1))

    def _gift(self, process):
        files = {}
        if not process.silent:
            files["recording"] = f"{process.pid}.recording"
            self.write(files["recording"], process.recording())
        if process.trace:
            files["trace"] = f"{process.pid}.trace"
            source = process.trace
            recorded = source if isinstance(source, Path) else TRACES / f"h200_{source}.json.gz"
            shutil.copy(recorded, self.path / files["trace"])
        gpus = (f"GPU-{process.pid}",) if process.gpu else ()
        return CapturedProcess(process.pid, process.rank, gpus, files)


def _seconds(process):
    return range(10, int(process.now) + 1)[-300:]


@pytest.fixture(scope="session")
def process():
    return Process


@pytest.fixture
def capture(tmp_path):
    return Directory(tmp_path)
