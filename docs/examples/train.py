"""The manual's training job. It knows nothing of underrun, and its data is slow to read."""

import argparse
import itertools
import queue
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.005)  # Stands in for a network file system.
        return torch.randn(512)


def upload_metrics():
    queue.Queue().get()  # Waits for an answer that never comes.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--hang-at", type=int, help="the step at which the job hangs")
    options = parser.parse_args()
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    loader = DataLoader(Images(), batch_size=16, num_workers=options.workers)
    steps = itertools.count(1)
    while True:
        for batch in loader:
            optimizer.zero_grad()
            model(batch.to(device)).square().mean().backward()
            optimizer.step()
            if next(steps) == options.hang_at:
                upload_metrics()


if __name__ == "__main__":
    main()
