"""Jobs for a real GPU. Name one. SIGUSR1 starves `heavy`."""

import gc
import os
import sys
import tempfile
import time

import loop
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

DEVICE = torch.device("cuda", torch.cuda.device_count() - 1)  # With no `set_device`.


def build(width, depth):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth))).to(DEVICE)
    return model, torch.optim.SGD(model.parameters(), lr=1e-5)


class Rows(Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, _):
        if "fault" in loop.flags:
            time.sleep(0.2)
        return torch.ones(4096)


def heavy():
    model, optimizer = build(4096, 4)
    for _, batch in zip(loop.steps(pace_s=0), DataLoader(Rows()), strict=False):
        loop.learn(model, optimizer, batch.to(DEVICE).repeat(4096, 1))


def stalling(stall):
    """Once SIGUSR1 has come, it stalls every 20 steps, so that most traces miss the stall."""
    model, optimizer = build(4096, 4)
    batch = torch.ones(4096, 4096, device=DEVICE)
    for step in loop.steps(pace_s=0):
        loop.learn(model, optimizer, batch)
        if "fault" in loop.flags and step % 20 == 0:
            stall(model)


def checkpoint():
    def save(model):
        with tempfile.TemporaryFile() as file:
            torch.save([model.state_dict(), *(torch.ones(2**26) for _ in range(3))], file)

    stalling(save)


def garbage():
    objects = [[number] for number in range(6_000_000)]

    def collect(_):
        return [gc.collect() for _ in range(3)], len(objects)

    stalling(collect)


def host():
    def post_metrics(_):
        time.sleep(1.5)

    stalling(post_metrics)


def hang():
    def wait_for_the_gpu(_):
        torch.cuda._sleep(60 * 10**9)  # Cycles. It reads as full utilization.
        torch.cuda.synchronize(DEVICE)

    stalling(wait_for_the_gpu)


def light(after_step=lambda: None):
    """Bound by its launches, which a profiler left attached slows most. Prints its pace."""
    model, optimizer = build(32, 10)
    batch, times = torch.randn(8, 32, device=DEVICE), []
    for _ in loop.steps(pace_s=0):
        began = time.perf_counter()
        loop.learn(model, optimizer, batch)
        times.append(time.perf_counter() - began)
        after_step()
        if len(times) == 200:
            print("pace", sorted(times)[len(times) // 10])
            times.clear()


def exits_during_a_capture():
    seen = []

    def after_step():
        seen.append(loop.is_profiled())
        if sum(seen[-10:]) > 3:
            sys.exit(loop.EXIT_STATUS)

    light(after_step)


def exits_after_a_capture():
    """Makes no CUDA call while CUPTI is being torn down."""
    seen = []

    def after_step():
        seen.append(loop.is_profiled())
        if seen[-3:] == [True, True, False]:
            sys.exit(loop.EXIT_STATUS)

    light(after_step)


def own_profiler():
    def after_step():
        if "fault" in loop.flags or (loop.is_profiled() and "started" in loop.flags):
            loop.flags.discard("fault")
            with torch.profiler.profile() as profile:
                torch.ones(8, device=DEVICE).cos()
            kernels = [
                e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA
            ]
            print("own kernels", len(kernels) > 0)
        if loop.is_profiled():
            loop.flags.add("started")

    light(after_step)


def leaks():
    kept = []
    light(lambda: kept.append(torch.empty(2**16, device=DEVICE)))


def graphed(wait=False):
    """The whole step, optimizer included, is one CUDA graph."""
    torch.cuda.set_device(DEVICE)
    model, optimizer = build(1024, 4)
    batch, side = torch.randn(512, 1024, device=DEVICE), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            loop.learn(model, optimizer, batch)
        while wait and not loop.flags:
            loop.learn(model, optimizer, batch)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loop.learn(model, optimizer, batch)
    print("graphed")
    for _ in loop.steps():
        graph.replay()
    assert model[0].weight.isfinite().all()


def graphed_later():
    """Once SIGUSR1 has come."""
    graphed(wait=True)


def reduce_overhead():
    model, optimizer = build(1024, 4)
    model, batch = torch.compile(model, mode="reduce-overhead"), torch.randn(512, 1024).to(DEVICE)
    for step in loop.steps():
        loop.learn(model, optimizer, batch)
        if step == 10:
            print("graphed")


def nccl():
    os.environ.update(MASTER_ADDR="127.0.0.1", RANK="0", WORLD_SIZE="1")
    torch.cuda.set_device(DEVICE)
    torch.distributed.init_process_group("nccl")
    model, optimizer = build(1024, 4)
    model, batch = nn.parallel.DistributedDataParallel(model), torch.randn(512, 1024, device=DEVICE)
    work = None
    for _ in loop.steps():
        loop.learn(model, optimizer, batch)
        if work:
            work.wait()
        work = torch.distributed.all_reduce(torch.ones(8, device=DEVICE), async_op=True)
    torch.distributed.destroy_process_group()


def cpu_only():
    loop.train()


globals()[sys.argv[1]]()
