"""What the jobs from public reports share. `reported.py` lists them, with their reports.

Each is a function, run as `python in_FRAMEWORK.py NAME [--fixed]` in a folder that it may fill.
A comment `fault: NAME...` marks each line that a verdict may name for those jobs.
"""

import argparse
import time

import numpy as np
import torch
from clock import Clock
from models import CLASSES, VOCABULARY, Sequential
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH, LENGTH, WIDTH = 16, 32, 128

parser = argparse.ArgumentParser()
parser.add_argument("name")
parser.add_argument("--fixed", action="store_true")
parser.add_argument("--seconds", type=float, default=8)
options = parser.parse_args()

FIXED = options.fixed
clock = Clock(options.seconds)
rng = np.random.default_rng(0)


def classifier():
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
    return Sequential(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), WIDTH)


def loss_of(logits, batch):
    return nn.functional.cross_entropy(logits, batch["labels"])


class Texts(Dataset):
    """Tokens in memory. `prepare` stands for whatever a job does to each sample."""

    def __init__(self, batches=400, prepare=None):
        tokens = torch.randint(VOCABULARY, (batches * BATCH, LENGTH))
        self.samples = [{"input_ids": row, "labels": i % CLASSES} for i, row in enumerate(tokens)]
        self.prepare = prepare

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        sample = dict(self.samples[index])
        return self.prepare(sample) if self.prepare else sample


def loader(batches=400, prepare=None, **settings):
    return DataLoader(Texts(batches, prepare), BATCH, **settings)


def download(sample):
    """Stands for a request to an object store."""
    time.sleep(0.004)  # fault: remote_samples validation_loader
    return sample


def post(metrics):
    """Stands for a request to a tracking server."""
    time.sleep(0.1)  # fault: remote_logger first_rank_logs closure_logs


def raise_recompile_limit():
    """As people do when they are warned that it was reached."""
    torch._dynamo.config.recompile_limit = 10_000
    torch._dynamo.config.accumulated_recompile_limit = 10_000
