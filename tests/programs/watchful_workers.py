"""A job whose workers are slow enough to be sampled, and check that nothing about them changes."""

import gc
import os
import random
import sys
import threading
import time

import loop
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

INTERVAL_S = sys.getswitchinterval()
THRESHOLDS = gc.get_threshold()


class Cycle:
    def __init__(self):
        self.itself = self

    def __del__(self):
        assert threading.get_ident() in {thread.ident for thread in threading.enumerate()}


class Rows(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        deadline = time.monotonic() + 0.01
        while time.monotonic() < deadline:
            Cycle()
            assert (sys.getswitchinterval(), gc.get_threshold()) == (INTERVAL_S, THRESHOLDS)
        assert "underrun" not in str(threading.enumerate())
        if get_worker_info() and index == 4:
            os.closerange(1000, 1024)
        return (torch.randn(16) + random.random(),)


if __name__ == "__main__":
    random.seed(0)
    start = sys.argv[1]
    options = {} if start == "none" else {"num_workers": 2, "multiprocessing_context": start}
    loader = DataLoader(Rows(), batch_size=4, persistent_workers=start == "spawn", **options)
    loop.train(limit=80, pace_s=0, source=(batch for _ in range(20) for (batch,) in loader))
