"""A simulated host and GPU that write a trace. Times are microseconds."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

from underrun.analysis import analyze

CALL_US = 5
LATENCY_US = 5


class Job:
    def __init__(self, rank=None, start=1e12):
        self.events = []
        self.rank = rank
        self.now = self.gpu_free = start
        self.thread = 1
        self.correlation = 0
        self.stream = 7
        self.launches_block = False

    def add(self, cat, name, ts, dur, tid=None, pid=100, **args):
        tid = self.thread if tid is None else tid
        event = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur}
        self.events.append(event | {"args": args})

    @contextmanager
    def inside(self, name, cat="user_annotation", **args):
        start = self.now
        yield
        self.add(cat, name, start, self.now - start, **args)

    def steps(self, count=4, first=0):
        for number in range(first, first + count):
            with self.inside(f"ProfilerStep#{number}"):
                yield number

    def sleep(self, us, name=None, cat="user_annotation"):
        if name:
            self.add(cat, name, self.now, us)
        self.now += us

    def _enqueue(self, call, cat, name, us, blocking=False, recorded=True, **args):
        self.correlation += 1
        start = max(self.gpu_free + 1, self.now + CALL_US + LATENCY_US)
        self.gpu_free = start + us
        if recorded:
            args["stream"] = self.stream
            self.add(cat, name, start, us, self.stream, 0, correlation=self.correlation, **args)
        with self.inside(call, "cuda_runtime", correlation=self.correlation):
            self.now = self.gpu_free + 1 if blocking else self.now + CALL_US

    def kernel(self, us, name="gemm", op="aten::linear", count=1, recorded=True, host_us=10):
        for _ in range(count):
            with self.inside(op, "cpu_op"):
                self.now += host_us
                self._enqueue("cudaLaunchKernel", "kernel", name, us, self.launches_block, recorded)

    def copy(self, us, name, size, op="aten::to"):
        with self.inside(op, "cpu_op"):
            self._enqueue("cudaMemcpyAsync", "gpu_memcpy", f"Memcpy {name}", us, True, bytes=size)
            self.sync("cudaStreamSynchronize")

    def item(self, op="aten::item"):
        self.copy(2, "DtoH (Device -> Pinned)", 4, op)

    def sync(self, call="cudaDeviceSynchronize"):
        with self.inside(call, "cuda_runtime"):
            self.now = max(self.now, self.gpu_free) + 2

    def all_reduce(self, us):
        self.kernel(us, "ncclDevKernel_AllReduce_Sum_f32_RING_LL", "c10d::allreduce_")

    def on_gpu(self):
        return [event for event in self.events if event["pid"] == 0]

    def encode(self):
        metadata = {} if self.rank is None else {"distributedInfo": {"rank": self.rank}}
        return json.dumps(metadata | {"traceEvents": self.events}).encode()

    def analyze(self):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "trace.json")
            path.write_bytes(self.encode())
            return analyze([path])
