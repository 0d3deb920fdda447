"""What changed between two analyses."""

from collections.abc import Callable, Mapping, Sequence

from underrun.analysis.decide.job import mean
from underrun.analysis.figures.totals import TOP
from underrun.analysis.phrases import percent, sentences, took
from underrun.errors import UnderrunError
from underrun.records.analysis import Analysis, Change, Comparison, TraceAnalysis, traced

_MAX_CHANGES = 15
# Two recordings of one job differ by about this much.
_NOISE_SHARE = 0.03
_NO_TRACE = "A capture with no trace cannot be compared. See it with `underrun show`."


def compare(before: Analysis, after: Analysis) -> Comparison:
    if not all(sides := [traced(before.ranks), traced(after.ranks)]):
        raise UnderrunError(_NO_TRACE)
    per_step = all(rank.step_us for side in sides for rank in side)

    def tables(table: Callable[[TraceAnalysis, bool], dict[str, float]]) -> list[dict[str, float]]:
        return [mean(table(rank, per_step) for rank in side) for side in sides]

    old, new = tables(_parts)
    before_us, after_us = round(sum(old.values()), 3), round(sum(new.values()), 3)
    # A part that one side lacks took no time there, while an op may only have left the top.
    parts = _changes(dict.fromkeys(new, 0.0) | old, dict.fromkeys(old, 0.0) | new)
    return Comparison(
        summary=sentences(
            _pace("A step" if per_step else "The window", before_us, after_us),
            parts and _largest(parts[0], before_us),
            f"The verdict is still {after.verdict.cause}."
            if before.verdict.cause == after.verdict.cause
            else f"The verdict went from {before.verdict.cause} to {after.verdict.cause}.",
        ),
        before=before.verdict,
        after=after.verdict,
        per="step" if per_step else "window",
        before_us=before_us,
        after_us=after_us,
        speedup=round(before_us / after_us, 3) if before_us and after_us else None,
        parts=parts,
        ops=_changes(*tables(_ops)),
        kernels=_changes(*tables(_kernels)),
        warnings=tuple(_warnings(sides, per_step)),
    )


def _parts(rank: TraceAnalysis, per_step: bool) -> dict[str, float]:
    accounts = [step.breakdown_us for step in rank.steps] if per_step else []
    return mean(accounts or [rank.breakdown_us])


def _ops(rank: TraceAnalysis, per_step: bool) -> dict[str, float]:
    # The host's ops keep to its steps, while the GPU may still be busy with an earlier one.
    steps = rank.step_count if rank.gpu and per_step else _repeats(rank, per_step)
    return {op.name: op.time_us / steps for op in rank.top_ops}


def _kernels(rank: TraceAnalysis, per_step: bool) -> dict[str, float]:
    steps = _repeats(rank, per_step)
    return {k.name: k.time_us / steps for k in rank.gpu.top_kernels} if rank.gpu else {}


def _repeats(rank: TraceAnalysis, per_step: bool) -> float:
    """How many steps' worth of computing the window holds: it may hold more than whole steps."""
    if not per_step:
        return 1
    each = _parts(rank, per_step).get("compute")
    all_listed = len(rank.steps) == rank.step_count
    return rank.breakdown_us["compute"] / each if each and all_listed else rank.step_count


def _changes(before: Mapping[str, float], after: Mapping[str, float]) -> tuple[Change, ...]:
    # What is missing from a full table may have taken as long as that table's least.
    floor = max((min(side.values()) for side in (before, after) if len(side) >= TOP), default=0)

    def least_change(name: str) -> float:
        change = abs(after.get(name, 0) - before.get(name, 0))
        return change if name in before and name in after else change - floor

    names = sorted({**before, **after}, key=least_change, reverse=True)
    return tuple(Change(name, before.get(name), after.get(name)) for name in names[:_MAX_CHANGES])


def _pace(subject: str, before_us: float, after_us: float) -> str:
    change = f"{subject} went from {took(before_us)} to {took(after_us)}"
    if not before_us or not after_us:
        return f"{change}."
    if abs(after_us - before_us) <= _NOISE_SHARE * before_us:
        return f"{change}, which is within {percent(_NOISE_SHARE)}."
    if after_us < before_us:
        return f"{change}: {before_us / after_us:,.2f} times as fast."
    return f"{change}: {after_us / before_us:,.2f} times as long."


def _largest(part: Change, before_us: float) -> str | None:
    old, new = part.before_us or 0, part.after_us or 0
    if abs(new - old) <= _NOISE_SHARE * before_us:
        return None
    return f"The largest change is in {part.name}, from {took(old)} to {took(new)}."


def _warnings(sides: Sequence[Sequence[TraceAnalysis]], per_step: bool) -> list[str]:
    warnings = [
        f"{label}: {warning}"
        for label, side in zip(("Before", "After"), sides, strict=True)
        for warning in dict.fromkeys(warning for rank in side for warning in rank.warnings)
    ]
    if not per_step:
        warnings.append("Steps are not marked on both sides: the windows may hold unequal work.")
    old, new = (side[0].gpu and (side[0].gpu.name or "a GPU") for side in sides)
    if old != new:
        warnings.append(f"The first ran on {old or 'no GPU'}, and the second on {new or 'no GPU'}.")
    return warnings
