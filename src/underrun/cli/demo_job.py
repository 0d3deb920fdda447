"""The demo's training job. It knows nothing of underrun, and its input turns slow on SIGUSR1."""

import signal
import threading
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

ROWS = 16
slow_storage = threading.Event()


class Rows(Dataset):  # type: ignore[misc]
    """The same row again and again, as if from a disk."""

    def __init__(self, width: int) -> None:
        self.row, self.delay_s = torch.randn(width), 0.01

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> torch.Tensor:
        if slow_storage.is_set():
            time.sleep(self.delay_s)
        return self.row


def main() -> None:
    signal.signal(signal.SIGUSR1, lambda *_: slow_storage.set())
    torch.set_num_threads(1)
    device, width, repeats = ("cuda", 4096, 256) if torch.cuda.is_available() else ("cpu", 512, 16)
    print(device, flush=True)
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())]
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    rows, began = Rows(width), time.monotonic()
    for step, batch in enumerate(DataLoader(rows, batch_size=ROWS), 1):
        if not slow_storage.is_set():  # On a slow machine too, the fault must dwarf a step.
            rows.delay_s = max(0.01, 3 * (time.monotonic() - began) / step / ROWS)
        optimizer.zero_grad()
        model(batch.to(device).repeat(repeats, 1)).square().mean().backward()
        optimizer.step()


if __name__ == "__main__":
    main()
