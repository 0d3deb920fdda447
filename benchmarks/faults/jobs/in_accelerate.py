"""Loops that Accelerate prepares."""

import gc
import time

import numpy as np
import torch
from accelerate import Accelerator
from clock import RANK, note
from common import (
    BATCH,
    FIXED,
    Texts,
    classifier,
    clock,
    loader,
    loss_of,
    options,
    raise_recompile_limit,
    rng,
)
from torch.utils.data import DataLoader, WeightedRandomSampler, default_collate

accelerator = Accelerator(cpu=True)


def train(data=None, model=None, criterion=loss_of, after_step=lambda loss: None):
    model = model or classifier()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    model, optimizer, data = accelerator.prepare(model, optimizer, data or loader())

    def step(batch):
        loss = criterion(model(batch["input_ids"]), batch)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    while True:
        for batch in data:
            loss = step(batch)  # one step
            after_step(loss)
            if clock.tick():
                return accelerator.end_training()


def list_of_arrays():
    waveform = rng.random(40_000, dtype=np.float32)

    def collate(samples):
        arrays = [waveform for _ in samples]
        audio = torch.as_tensor(np.stack(arrays) if FIXED else arrays)  # fault: list_of_arrays
        return default_collate(samples) | {"audio": audio}

    train(loader(collate_fn=collate))


def whole_file():
    np.savez_compressed("fields", images=rng.integers(256, size=(200, 32, 32)))
    np.save("fields", np.load("fields.npz")["images"])
    mapped = np.load("fields.npy", mmap_mode="r")

    def read(sample):
        images = mapped if FIXED else np.load("fields.npz")["images"]  # fault: whole_file
        return sample | {"image": np.array(images[sample["labels"]])}

    train(loader(prepare=read, num_workers=1))


def save_state():
    model = classifier()
    model.register_buffer("frozen_backbone", torch.randn(40_000_000))

    def save(loss):
        if clock.every(200 if FIXED else 3):
            accelerator.save_state("state")  # fault: save_state

    train(model=model, after_step=save)


def collecting_dataset():
    class Collecting(Texts):
        def __getitem__(self, index):
            if index % (4 * BATCH) == 0:
                gc.collect()  # fault: collecting_dataset
            return super().__getitem__(index)

    model, data = classifier(), Collecting()
    data.index = [{"shard": [shard]} for shard in range(300_000)]
    if FIXED:
        torch.optim.AdamW(model.parameters())  # Its first use imports much.
        gc.freeze()
    train(DataLoader(data, BATCH), model)


def counter_in_module():
    raise_recompile_limit()

    class Annealed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = torch.tensor(1) if FIXED else 1  # fault: counter_in_module

        def forward(self, logits, batch):  # fault: counter_in_module
            self.calls += 1  # fault: counter_in_module
            return loss_of(logits * (1 + 1 / self.calls), batch)

    compiled = torch.compile(Annealed(), backend="aot_eager")

    def criterion(logits, batch):
        return compiled(logits, batch)  # fault: counter_in_module

    train(criterion=criterion)


def sampler_weights():
    data, masks = Texts(), rng.integers(2, size=(10, 50_000))
    stored = masks if FIXED else masks.tolist()
    weights = [np.array(stored[i % 10]).any() for i in range(len(data))]  # fault: sampler_weights
    train(DataLoader(data, BATCH, sampler=WeightedRandomSampler(weights, len(data))))


def extra_loss():
    kept, probe = [], torch.randn(4000, 1, 1, requires_grad=True)

    def criterion(logits, batch):
        extra = (logits * probe).square().mean()  # fault: extra_loss
        kept.append(extra.item() if FIXED else extra)  # fault: extra_loss
        return loss_of(logits, batch)

    note("fault")
    train(criterion=criterion)


def backward_hook():
    def inspect(gradient):
        until = time.monotonic() + (0 if FIXED else 0.08)
        while time.monotonic() < until:  # fault: backward_hook
            pass  # fault: backward_hook

    model = classifier()
    if RANK == 1:
        model.head.weight.register_hook(inspect)
    train(model=model)


def gather_on_main():
    def report(loss):
        if clock.every(60) and (FIXED or accelerator.is_main_process):
            note("fault")
            losses = accelerator.gather_for_metrics(loss.detach())  # fault: gather_on_main
            accelerator.print(losses.mean())

    train(after_step=report)


if __name__ == "__main__":
    globals()[options.name]()
