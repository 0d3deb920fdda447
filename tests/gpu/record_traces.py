"""Records the traces in tests/fixtures/traces on a GPU, one planted fault each.

Usage: python tests/gpu/record_traces.py OUTPUT_DIRECTORY
"""

import gc
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class SlowRows(Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.ones(4096)


def trainer(width, rows, depth=3):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    model = nn.Sequential(*layers).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    fixed = torch.randn(rows, width, device="cuda")

    def train(batch=fixed):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return model, train


def post_metrics(loss):
    loss.item()
    time.sleep(0.05)


def workloads(scratch):
    model, large = trainer(4096, 4096)
    _, small = trainer(32, 8, depth=10)
    batches = iter(DataLoader(SlowRows(), batch_size=16))
    pageable = torch.ones(64 * 2**20)
    values = torch.rand(100, device="cuda")
    garbage = [[index] for index in range(2_000_000)]
    compiled = torch.compile(lambda x: x.sin() + 1, dynamic=False, backend="eager")
    return {
        "healthy": lambda _: large(),
        "healthy_item": lambda _: large().item(),
        "input": lambda _: large(next(batches).cuda()),
        "launch": lambda _: small(),
        "sync": lambda _: sum(value.square().item() for value in values),
        "copy": lambda _: large(pageable.cuda()[: 64 * 4096].view(64, 4096)),
        "host": lambda _: post_metrics(large()),
        "checkpoint": lambda _: (large(), torch.save(model.state_dict(), scratch / "model.pt")),
        "gc": lambda _: (large(), gc.collect(), len(garbage)),
        "compile": lambda step: (large(), compiled(values[: step + 2])),
    }


def main(output):
    output.mkdir(parents=True, exist_ok=True)
    gpu = torch.cuda.get_device_name().split()[1].lower()
    with tempfile.TemporaryDirectory() as scratch:
        for name, work in workloads(Path(scratch)).items():
            schedule = torch.profiler.schedule(wait=2, warmup=1, active=3, repeat=1)
            with torch.profiler.profile(schedule=schedule) as profile:
                for step in range(6):
                    work(step)
                    profile.step()
            profile.export_chrome_trace(str(output / f"{gpu}_{name}.json.gz"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
