"""A plain training script, in which a fault can begin partway through. It knows of no profiler.

A comment `fault: NAME` marks each line that a verdict may name for that fault.
"""

import argparse
import gc
import logging
import multiprocessing
import queue
import random
import tempfile
import threading
import time

import torch
import torch.distributed as dist
from clock import RANK, RANKS, note, note_step
from models import CLASSES, MODELS
from torch.utils.data import DataLoader, Dataset, default_collate

BATCH = 16
SEVERITY = 2
"""A fault adds this many times the usual step time, so the job runs three times as long."""

parser = argparse.ArgumentParser()
parser.add_argument("model", choices=MODELS)
parser.add_argument("--fault")
parser.add_argument("--rank", type=int, help="the only rank that has the fault")
parser.add_argument("--every", type=int, default=1, help="steps between stalls")
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--compile", action="store_true")
parser.add_argument("--anneal", action="store_true", help="raise the temperature, as a tensor")
parser.add_argument("--save-each-epoch", action="store_true")
parser.add_argument("--onset", type=float, default=6, help="seconds of health")
parser.add_argument("--seconds", type=float, default=20)
options = parser.parse_args()

extra_s = multiprocessing.Value("d", 0.0, lock=False)
"""What the fault adds to each step, once it has begun. The workers read it too."""
retained = []


def has(fault):
    return extra_s.value > 0 and options.fault == fault and options.rank in (None, RANK)


def stall_s():
    """Workers run side by side, and beside the step."""
    return extra_s.value * (options.workers * 1.5 or 1)


class Samples(Dataset):
    def __init__(self, make, count):
        self.items = [(make(), random.randrange(CLASSES)) for _ in range(count)]

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        if has("slow_dataset"):
            time.sleep(stall_s() / BATCH)  # fault: slow_dataset
        return self.items[index]


def collate(samples):
    if has("slow_collate"):
        until = time.monotonic() + stall_s()
        while time.monotonic() < until:  # fault: slow_collate
            samples.sort(key=len)  # fault: slow_collate
    return default_collate(samples[: random.randint(BATCH // 2, BATCH)])  # Steps are noisy.


class Tracker(logging.Handler):
    def emit(self, record):
        if has("blocking_log") and record.step % options.every == 0:
            time.sleep(extra_s.value * options.every)  # fault: blocking_log


class Recurring:
    """Repeats a stall of any length often enough to cost what the other faults do."""

    def __init__(self):
        self.due_at = 0.0

    def run(self, stall):
        if (began := time.monotonic()) >= self.due_at:
            stall()
            self.due_at = time.monotonic() + (time.monotonic() - began) / SEVERITY


def collect_garbage():
    gc.collect()  # fault: gc


def save(model, shards=0):
    state = {"model": model.state_dict(), "shards": [torch.zeros(256) for _ in range(shards)]}
    with tempfile.TemporaryFile() as file:
        torch.save(state, file)  # fault: checkpoint


def deadlock():
    first, second = threading.Lock(), threading.Lock()

    def upload():
        with second:
            first.acquire()

    with first:
        threading.Thread(target=upload, name="uploader", daemon=True).start()
        time.sleep(0.1)
        second.acquire()  # fault: deadlock


def criterion(logits, labels, temperature):
    return torch.nn.functional.cross_entropy(logits * (1 + 1 / temperature), labels)


class Trainer:
    def __init__(self, model):
        self.model = torch.nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        self.criterion, self.temperature = criterion, torch.tensor(1) if options.anneal else 1
        self.recurring, self.steps = Recurring(), 0
        if options.compile:
            torch._dynamo.config.recompile_limit = 10_000
            torch._dynamo.config.accumulated_recompile_limit = 10_000
            self.criterion = torch.compile(criterion, backend="aot_eager", dynamic=False)
            for size in range(BATCH // 2, BATCH + 1):
                logits = torch.zeros(size, CLASSES, requires_grad=True) + 0
                labels = torch.zeros(size, dtype=torch.long)
                self.criterion(logits, labels, self.temperature).backward()

    def step(self, inputs, labels):
        self.temperature += options.anneal or has("recompile")
        logits = self.model(inputs)
        self.criterion(logits, labels, self.temperature).backward()  # fault: recompile
        self.steps += 1
        if self.steps % options.accumulate == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()
        logging.info("step done", extra={"step": self.steps})
        if has("gc"):
            self.recurring.run(collect_garbage)
        if has("checkpoint"):
            self.recurring.run(lambda: save(self.model, shards=400 * options.every))
        if has("deadlock"):
            deadlock()
        if has("lost_message"):
            queue.Queue().get()  # fault: lost_message
        if has("extra_barrier"):
            dist.barrier()  # fault: extra_barrier


def validate(model, loader):
    model.eval()
    with torch.set_grad_enabled(has("leak")):
        for inputs, labels in loader:  # fault: leak
            loss = criterion(model(inputs), labels, 1)  # fault: leak
            retained.append(loss)  # fault: leak
    model.train()


def elapsed(since):
    """By rank 0's clock, so that all ranks act in the same step."""
    seconds = torch.tensor(time.monotonic() - since)
    if RANKS > 1:
        dist.broadcast(seconds, 0)
    return seconds.item()


def main():
    random.seed(RANK)
    logging.basicConfig(level=logging.INFO, handlers=[Tracker()])
    if RANKS > 1:
        dist.init_process_group("gloo")
    model, make = MODELS[options.model]()
    loader = DataLoader(
        Samples(make, 100 * BATCH), BATCH, True, num_workers=options.workers, collate_fn=collate
    )
    held_out = DataLoader(Samples(make, 6 * BATCH), BATCH)
    trainer = Trainer(model)
    began = time.monotonic()
    while True:
        for inputs, labels in loader:
            trainer.step(inputs, labels)  # one step
            note_step()
            if trainer.steps % 5:
                continue
            seconds = elapsed(began)
            if seconds > options.seconds:
                return
            if options.fault and seconds > options.onset and not extra_s.value:
                extra_s.value = SEVERITY * seconds / trainer.steps
                note("fault")
        validate(model, held_out)
        if options.save_each_epoch:
            save(model)


if __name__ == "__main__":
    main()
