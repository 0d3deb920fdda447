"""Jobs to be judged from outside, or with no steps, or side by side. Name one."""

import multiprocessing
import os
import sys
import threading
import time

import loop
import torch


def report():
    time.sleep(0.05)  # The slow report.


class Photos(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(0.02)  # The slow sample.
        return (torch.zeros(16),)


def train(after_step, **options):
    def announce(step):
        if step == 2:
            print("training", flush=True)
        after_step()

    loop.train(announce, pace_s=0, **options)


def slow_report(limit=None):
    train(report, limit=limit)


def slow_workers():
    train(lambda: None, source=loop.batches(dataset=Photos(), num_workers=1))


def in_a_thread():
    threading.Thread(target=time.sleep, args=(600,), name="sleeper", daemon=True).start()
    thread = threading.Thread(target=slow_report, name="trainer")
    thread.start()
    thread.join()


def prepares_for_ever():
    print("preparing", flush=True)
    while "stop" not in loop.flags:
        sum(range(100_000))  # The endless preparation.


def trial(is_slow, seconds):
    ends_at = time.monotonic() + seconds

    def after_step():
        if is_slow:
            report()
        if time.monotonic() > ends_at:
            loop.flags.add("stop")

    wide = torch.nn.Sequential(torch.nn.Linear(16, 1000), torch.nn.Linear(1000, 1000))
    train(after_step, network=loop.model if is_slow else wide)


def sweep(seconds="600", slow="01"):
    """Forked children end by `os._exit`."""
    fork = multiprocessing.get_context("fork")
    trials = [fork.Process(target=trial, args=(s == "1", float(seconds))) for s in slow]
    for process in trials:
        process.start()
    for process in trials:
        process.join()


def one_trial():
    trial(os.environ["RANK"] == "1", 6)


globals()[sys.argv[1]](*sys.argv[2:])
