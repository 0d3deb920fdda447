"""What changed between two analyses."""

from collections.abc import Callable, Mapping, Sequence

from underrun.analysis.ranks import mean
from underrun.analysis.wording import percent, sentences, took
from underrun.records.analysis import Analysis, Change, Comparison, JobAnalysis, TraceAnalysis

_MAX_CHANGES = 15
# Two recordings of one job differ by about this much.
_NOISE_SHARE = 0.03

_Table = Callable[[TraceAnalysis], Mapping[str, float]]


def compare(before: Analysis, after: Analysis) -> Comparison:
    sides = [side.ranks if isinstance(side, JobAnalysis) else (side,) for side in (before, after)]
    per_step = all(rank.step_us for side in sides for rank in side)

    def tables(table: _Table) -> list[dict[str, float]]:
        return [
            mean(
                {
                    name: us / (rank.step_count if per_step else 1)
                    for name, us in table(rank).items()
                }
                for rank in side
            )
            for side in sides
        ]

    old, new = (mean(_parts(rank, per_step) for rank in side) for side in sides)
    before_us, after_us = round(sum(old.values()), 3), round(sum(new.values()), 3)
    # A part that one side lacks took no time there, while an op may only have left the top.
    parts = _changes(dict.fromkeys(new, 0.0) | old, dict.fromkeys(old, 0.0) | new)
    return Comparison(
        summary=sentences(
            _pace("A step" if per_step else "The window", before_us, after_us),
            _largest(parts, before_us),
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
        ops=_changes(*tables(lambda rank: {op.name: op.time_us for op in rank.top_ops})),
        kernels=_changes(*tables(_kernels)),
        warnings=tuple(_warnings(sides, per_step)),
    )


def _parts(rank: TraceAnalysis, per_step: bool) -> dict[str, float]:
    accounts = [step.breakdown_us for step in rank.steps] if per_step else []
    return {str(part): us for part, us in mean(accounts or [rank.breakdown_us]).items()}


def _kernels(rank: TraceAnalysis) -> dict[str, float]:
    return {kernel.name: kernel.time_us for kernel in rank.gpu.top_kernels} if rank.gpu else {}


def _changes(before: Mapping[str, float], after: Mapping[str, float]) -> tuple[Change, ...]:
    names = sorted({**before, **after}, key=lambda n: -abs(after.get(n, 0) - before.get(n, 0)))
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


def _largest(parts: Sequence[Change], before_us: float) -> str | None:
    for part in parts[:1]:
        old, new = part.before_us or 0, part.after_us or 0
        if abs(new - old) > _NOISE_SHARE * before_us:
            return f"The largest change is in {part.name}, from {took(old)} to {took(new)}."
    return None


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
