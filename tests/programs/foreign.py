"""Trains until SIGTERM, with a byte that is not UTF-8 in every name that the agent reports."""

import os
import threading
import time

import torch

NAME = os.fsdecode(b"caf\xe9")

threading.Thread(target=time.sleep, args=(600,), name=NAME, daemon=True).start()
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    time.sleep(0.03)
