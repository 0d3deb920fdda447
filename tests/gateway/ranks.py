"""One rank of a DDP job over gloo. SIGUSR1 turns its input slow, and SIGUSR2 stuck or free."""

import signal
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

flags, images = set(), torch.randn(16, 128, 128)
signal.signal(signal.SIGUSR1, lambda *_: flags.add("slow"))
signal.signal(signal.SIGUSR2, lambda *_: flags.symmetric_difference_update({"stuck"}))


class Rows(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, _):
        while "stuck" in flags:
            time.sleep(0.1)
        if "slow" in flags:
            time.sleep(0.15)
        return images


dist.init_process_group("gloo")
network = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(16, 32, 5))
optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
for batch in DataLoader(Rows()):
    optimizer.zero_grad()
    network(batch).square().mean().backward()
    optimizer.step()
