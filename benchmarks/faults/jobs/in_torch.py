"""Loops in bare PyTorch."""

import torch
from common import FIXED, classifier, clock, loader, loss_of, options, post
from torch import nn


def closure_logs():
    hidden = [layer for _ in range(2) for layer in (nn.Linear(128, 128), nn.Tanh())]
    model = nn.Sequential(nn.Linear(2, 128), *hidden, nn.Linear(128, 1))
    optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=4, history_size=3)
    points, losses = torch.rand(6000, 2), []

    def closure():
        optimizer.zero_grad()
        loss = (model(points) - (9 * points).sin().prod(1, keepdim=True)).square().mean()
        loss.backward()
        losses.append(loss.item())
        if not FIXED or len(losses) == 200:
            post(losses)  # fault: closure_logs
            losses.clear()
        return loss

    while not clock.tick():
        optimizer.step(closure)  # one step


def anomaly_at_import():
    torch.autograd.set_detect_anomaly(not FIXED)  # fault: anomaly_at_import
    model = classifier()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(batch):
        loss_of(model(batch["input_ids"]), batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    for batch in loader(2000):
        step(batch)  # one step
        if clock.tick():
            break


if __name__ == "__main__":
    globals()[options.name]()
