"""Jobs that stop stepping on SIGUSR1. Name one."""

import ctypes
import os
import sys
import time

import loop
import torch
from torch.utils.data import DataLoader


def wait_for_peers():
    if int(os.environ["RANK"]) == 1:
        time.sleep(600)  # The odd one out.
    torch.distributed.barrier()


def sleep():
    """Until the next SIGUSR1."""
    while "fault" in loop.flags:
        time.sleep(0.05)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)  # Holds the GIL.


def validate_at_length():
    loop.model.eval()
    for _, (batch,) in zip(range(70), DataLoader(loop.rows), strict=False):
        loop.model(batch)
        time.sleep(0.1)
    loop.model.train()


class SlowDisk:
    def write(self, data):
        with open(os.devnull, "wb") as file:
            file.write(data)
        time.sleep(0.1)

    def flush(self):
        pass


def save_at_length():
    torch.save([torch.ones(50_000) for _ in range(16)], SlowDisk())


def after_step(step):
    if "fault" in loop.flags or (stall is wait_for_peers and step == 150):
        stall()
        loop.flags.discard("fault")
        print("resumed")


stall = globals()[sys.argv[1]]
if stall is wait_for_peers:
    torch.distributed.init_process_group("gloo")
loop.train(after_step)
