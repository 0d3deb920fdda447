"""A job's own record of its pace, which the runner reads from its output."""

import os
import time
from pathlib import Path

RANK = int(os.environ.get("RANK", 0))
RANKS = int(os.environ.get("WORLD_SIZE", 1))


def note(event):
    os.write(1, f"{event} at {time.time():.4f}\n".encode())


def note_step():
    if RANK == 0:
        note("step")


class Clock:
    """Ends a job some seconds after its first step."""

    def __init__(self, seconds):
        self.seconds, self.steps, self.ends_at, self.done = seconds, 0, None, False

    def tick(self):
        note_step()
        self.steps += 1
        self.ends_at = self.ends_at or time.monotonic() + self.seconds
        late = time.monotonic() > self.ends_at
        if RANKS > 1:  # They agree through a file, since a collective would change who waits where.
            if late and RANK == 0:
                Path(f"last-step-{self.steps + 2}").touch()
            late = Path(f"last-step-{self.steps}").exists()
        self.done = self.done or late
        return self.done

    def every(self, steps):
        return self.steps % steps == steps - 1
