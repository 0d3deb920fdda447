"""One file for each cause in `records.causes.CAUSES`, and for each remark on the node."""

from importlib import import_module

from underrun.analysis.rules.base import Rule
from underrun.records.causes import CAUSES

REMARKS = ("cpu_shortage", "slow_clocks", "small_batch")
RULES: dict[str, Rule] = {
    name: import_module(f"{__name__}.{name}").RULE for name in (*CAUSES, *REMARKS)
}
