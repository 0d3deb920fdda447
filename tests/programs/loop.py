"""A small training loop that the other programs share. SIGTERM ends it cleanly."""

import hashlib
import itertools
import signal
import time

import quick_start  # noqa: F401
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXIT_STATUS = 7
flags = set()
signal.signal(signal.SIGTERM, lambda *_: flags.add("stop"))
signal.signal(signal.SIGUSR1, lambda *_: flags.symmetric_difference_update({"fault"}))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.1), nn.ReLU(), nn.Linear(32, 1))
rows = TensorDataset(torch.randn(4096, 16))
is_profiled = torch.autograd._profiler_enabled


def batches(**options):
    loader = DataLoader(options.pop("dataset", rows), batch_size=4, shuffle=True, **options)
    while True:
        yield from (batch for (batch,) in loader)


def learn(network, optimizer, batch):
    optimizer.zero_grad()
    with torch.profiler.record_function('the "forward" pass'):
        loss = network(batch).square().mean()
    loss.backward()
    optimizer.step()


def steps(limit=None, pace_s=0.01):
    for step in itertools.islice(itertools.count(), limit):
        if "stop" in flags:
            return
        yield step
        time.sleep(pace_s)


def train(after_step=lambda step: None, limit=None, pace_s=0.01, network=model, source=None):
    optimizer = torch.optim.Adam(network.parameters())
    source, done = source or batches(), 0
    for step in steps(limit, pace_s):
        learn(network, optimizer, next(source))
        after_step(step)
        done += 1
    weights = repr([parameter.tolist() for parameter in model.parameters()])
    print("steps", done, "weights", hashlib.sha256(weights.encode()).hexdigest())
