"""Trains until SIGTERM, or for a number of steps. SIGUSR1 turns its input slow, and back."""

import sys
import time

import loop
from torch.utils.data import Dataset


class Rows(Dataset):
    def __len__(self):
        return len(loop.rows)

    def __getitem__(self, index):
        if "fault" in loop.flags:
            time.sleep(0.1)
        return loop.rows[index]


limit = int(sys.argv[1]) if len(sys.argv) > 1 else None
loop.train(limit=limit, pace_s=0 if limit else 0.03, source=loop.batches(dataset=Rows()))
sys.exit(loop.EXIT_STATUS)
