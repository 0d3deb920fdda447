"""Jobs whose time goes to code away from the training loop. Name one.

A comment with its name marks the line that a verdict should give.
"""

import sys
import threading
import time
import zlib

import loop
import torch
from torch.utils.data import DataLoader, Dataset, Subset


class Rows(Dataset):
    def __init__(self, count=10**6):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.ones(16)


class Remote(Rows):
    def __getitem__(self, index):
        time.sleep(0.1)  # forked spawned restarted beside_validation
        return torch.ones(16)


class Augmented(Rows):
    def __getitem__(self, index):
        sorted(str(number) for number in range(8000))  # brief_transform no_workers
        return torch.ones(16)


class Names(Rows):
    def __init__(self):
        super().__init__(2000)
        self.names = [f"{number:>500}" for number in range(400_000)]

    def __getitem__(self, index):
        time.sleep(0.02)
        letters = sum(map(len, self.names[200 * index : 200 * (index + 1)]))  # copied
        return torch.full((16,), letters / 1e5)


class Order:
    def __iter__(self):
        for index in range(10**6):
            time.sleep(0.05)  # sampler
            yield index


def stack_slowly(rows):
    time.sleep(0.1)  # collated
    return torch.stack(rows)


def open_files(_):
    time.sleep(1)  # slow_start stateful


def split_up(rows):
    return [torch.stack(rows), *(torch.ones(1) for _ in range(40))]


def count_events():
    while True:
        sum(number % 7 for number in range(10**6))  # gil


def compress_logs():
    text = bytes(range(256)) * 200_000
    while True:
        zlib.compress(text)


def epochs(loader):
    while True:
        yield from loader


def beside_validation():
    validation = DataLoader(Remote(1), num_workers=1, persistent_workers=True)
    for step, batch in enumerate(DataLoader(Remote(), num_workers=1)):
        if step == 3:
            with torch.no_grad():
                list(validation)
        yield batch


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Rows(5), num_workers=1, worker_init_fn=open_files)


def beside(work, pause_s):
    threading.Thread(target=work, name="telemetry", daemon=True).start()
    while True:
        if pause_s:
            time.sleep(pause_s)  # without_gil
        yield torch.ones(16)


SOURCES = {
    "forked": lambda: DataLoader(Remote(), num_workers=2),
    "spawned": lambda: DataLoader(Remote(), num_workers=1, multiprocessing_context="spawn"),
    "restarted": lambda: DataLoader(Remote(6), num_workers=1),
    "beside_validation": beside_validation,
    "brief_transform": lambda: DataLoader(Augmented(), batch_size=32, num_workers=1),
    "no_workers": lambda: DataLoader(Augmented(), batch_size=32),
    "collated": lambda: DataLoader(Rows(), num_workers=1, collate_fn=stack_slowly),
    "slow_start": lambda: DataLoader(Rows(5), num_workers=1, worker_init_fn=open_files),
    "stateful": stateful,
    "sampler": lambda: DataLoader(Rows(), sampler=Order(), num_workers=1),
    "handover": lambda: (b[0] for b in DataLoader(Rows(), num_workers=1, collate_fn=split_up)),
    "copied": lambda: DataLoader(Subset(Names(), range(2000)), num_workers=1),
    "gil": lambda: beside(count_events, 0),
    "without_gil": lambda: beside(compress_logs, 0.2),
}

if __name__ == "__main__":
    optimizer, source = torch.optim.SGD(loop.model.parameters()), SOURCES[sys.argv[1]]()
    for batch in epochs(source):
        loop.learn(loop.model, optimizer, batch)
