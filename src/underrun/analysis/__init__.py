"""From PyTorch traces to a verdict. Needs no daemon, torch or GPU."""

from underrun.analysis.comparison import compare
from underrun.analysis.files import analyze
from underrun.analysis.ranks import combine

__all__ = ["analyze", "combine", "compare"]
