"""Trains beside one hazard until SIGTERM, and prints its weights' digest every ten steps.

Usage: trainer.py HAZARD [STEPS]. Given STEPS it runs flat out, as a reference. Every hazard but
the compilers leaves the arithmetic alone, so one `plain` run is the reference for them all.
"""

import hashlib
import itertools
import os
import select
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

HAZARD, *LIMIT = sys.argv[1:]
PACE_S = 0 if LIMIT else 0.1
stopping = []


def say(line):
    """In one write, as threads and processes share the output."""
    os.write(sys.stdout.fileno(), f"{line}\n".encode())


def train(prepare=lambda model: model, workers=0, after_step=lambda: bool(stopping)):
    """`after_step` says whether to stop."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.1), nn.ReLU(), nn.Linear(32, 1))
    loader = DataLoader(torch.randn(44, 16), batch_size=4, num_workers=workers)
    network, optimizer = prepare(model), torch.optim.Adam(model.parameters())
    longest_s, began = 0.0, None
    for step, batch in enumerate((batch for _ in itertools.count() for batch in loader), 1):
        optimizer.zero_grad()
        with torch.profiler.record_function("forward"):
            loss = (network(batch) - batch.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        now = time.perf_counter()
        longest_s, began = max(longest_s, now - (began or now)), now
        stop = after_step()
        if step % 10 == 0:
            weights = repr([parameter.tolist() for parameter in model.parameters()])
            say(f"weights {step} {hashlib.sha256(weights.encode()).hexdigest()}")
            if stop or [str(step)] == LIMIT:
                say(f"longest step {longest_s:.3f}")
                return
        select.select([], [], [], PACE_S)  # `time.sleep` fails under libfaketime 0.9.10.


def collectives():
    """An all-reduce is in flight across the end of every step."""
    dist.init_process_group("gloo")
    in_flight = []

    def after_step():
        votes = torch.tensor(float(len(stopping)))
        in_flight.append((dist.all_reduce(votes, async_op=True), votes))
        if len(in_flight) == 1:
            return False
        work, votes = in_flight.pop(0)
        work.wait()
        return bool(votes)

    train(nn.parallel.DistributedDataParallel, after_step=after_step)
    in_flight.pop()[0].wait()
    dist.destroy_process_group()


def own_profilers():
    """A job that has profiled is never traced again, so each overlap takes a fresh process."""
    torch.optim.Adam([torch.ones(1)])  # Its imports are slow, and are made once for all.
    for life in itertools.count():
        if stopping:
            return
        if (pid := os.fork()) == 0:
            overlap(life)
            sys.exit()
        say(f"{pid} lives life {life}")
        assert os.waitpid(pid, 0)[1] == 0


def overlap(life):
    """Starts a profiler some steps into ours: on this thread, on another, or on an awaited one."""
    seen, thread = [], threading.Thread(target=profile, args=(life,))

    def after_step():
        if torch.autograd._profiler_enabled():
            seen.append(True)
            if len(seen) == 1 + life % 5:
                thread.run() if life % 3 == 0 else thread.start()
                if life % 3 == 2:
                    thread.join()
        return bool(stopping)

    train(after_step=after_step)


def profile(life):
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=2) if life % 2 else None
    with torch.profiler.profile(schedule=schedule) as theirs:
        for _ in range(3):
            theirs.step()
            torch.ones(2).cos()
    assert "aten::cos" in {event.name for event in theirs.events()}
    say(f"life {life} profiled")


signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
{
    "plain": train,
    "collectives": collectives,
    "forking_workers": lambda: train(workers=1),
    "own_profilers": own_profilers,
    "aot_eager": lambda: train(lambda model: torch.compile(model, backend="aot_eager")),
    "inductor": lambda: train(torch.compile),
}[HAZARD]()
