"""The jobs, and the verdict that each deserves."""

from pathlib import Path
from typing import NamedTuple

SCRIPT = Path(__file__).with_name("train.py")


class Scenario(NamedTuple):
    kind: str
    model: str
    cause: str | None
    """`None` for a healthy job."""
    fault: str | None = None
    flags: str = ""
    ranks: int = 1
    rank: int | None = None

    @property
    def name(self):
        return f"{self.kind}-{self.model}"

    @property
    def arguments(self):
        fault = ["--fault", self.fault] if self.fault else []
        rank = [] if self.rank is None else ["--rank", str(self.rank)]
        return [self.model, *fault, *rank, *self.flags.split()]

    @property
    def lines(self):
        """Those that a right verdict may name. In workers, that is where the job waits for them."""
        in_workers = self.cause == "input" and "--workers" in self.flags
        mark = f"# fault: {'in_workers' if in_workers else self.fault}"
        source = SCRIPT.read_text().splitlines()
        return [number for number, line in enumerate(source, 1) if line.endswith(mark)]


def _on_three_models(kind, cause, *flags):
    models = ("mlp", "conv", "transformer")
    return [Scenario(kind, m, cause, kind, f) for m, f in zip(models, flags, strict=True)]


SCENARIOS = (
    *_on_three_models("slow_dataset", "input", "", "--workers 2", ""),
    *_on_three_models("slow_collate", "input", "", "", "--workers 1"),
    *_on_three_models("blocking_log", "host", "", "--every 10", "--every 50"),
    *_on_three_models("gc", "gc", "", "", ""),
    *_on_three_models("checkpoint", "checkpoint", "--every 10", "--every 25", "--every 50"),
    *_on_three_models("recompile", "compile", *["--compile"] * 3),
    Scenario("slow_rank", "mlp", "straggler", "slow_dataset", ranks=2, rank=1),
    Scenario("slow_rank", "conv", "straggler", "blocking_log", "--every 30", ranks=2, rank=0),
    Scenario("slow_rank", "transformer", "straggler", "blocking_log", ranks=2, rank=1),
    Scenario("deadlock", "mlp", "hang", "deadlock"),
    Scenario("deadlock", "conv", "hang", "lost_message", ranks=2, rank=1),
    Scenario("deadlock", "transformer", "hang", "extra_barrier", ranks=3, rank=2),
    *_on_three_models("leak", "memory_growth", "", "", ""),
    Scenario("healthy", "mlp", None),
    Scenario("healthy", "lstm", None),
    Scenario("healthy_workers", "conv", None, flags="--workers 2"),
    Scenario("healthy_saving", "transformer", None, flags="--save-each-epoch --accumulate 4"),
    Scenario("healthy_compiled", "mlp", None, flags="--compile"),
    Scenario("healthy_ddp", "conv", None, ranks=2),
)
