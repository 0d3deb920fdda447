"""One rank keeps the others waiting. Only ranks side by side show it, so `decide` finds it."""

from underrun.analysis.phrases import took
from underrun.analysis.rules.base import Rule
from underrun.records.findings import Finding
from underrun.text import counted


def describe(finding: Finding) -> str:
    m = finding.measurements
    others = "the other rank waits" if m["others"] == 1 else f"the other {m['others']} ranks wait"
    lateness = f"{took(m['late_us'])} of a {took(m['step_us'])} step"
    steps = counted(m["steps"], "step")
    own = f"Its own cause is {m['own_cause']}"
    if finding.variant == "stalled":
        return f"Rank {m['rank']} is late, and {others} for it: {lateness}, over {steps}. {own}."
    return (
        f"Rank {m['rank']} is late in {m['late_steps']} of {steps}, and {others} for it in "
        f"collectives: {lateness}. {own}, which takes {took(m['excess_us'])} a step more than on "
        "the others."
    )


RULE = Rule(describe, lambda finding: f"Fix rank {finding.measurements['rank']}, not the network.")
