"""What a reading can be. A failing GPU or driver answers success with values far outside this."""

from typing import Any

# A counter with all its bits set is a failed read.
_COUNT_32 = 0, 2**32 - 2
_COUNT_64 = 0, 2**63 - 2

_BOUNDS: dict[str, tuple[float, float]] = {
    "ratio": (0, 1),
    "celsius": (-100, 200),
    "watts": (0, 20_000),
    "joules": (0, 1e13),
    "hertz": (0, 50e9),
    "bytes": _COUNT_64,
    "fan_speed_ratio": (0, 2),  # Of a rated speed, which a fan may exceed.
    "ecc_errors": _COUNT_64,
    **dict.fromkeys(("minor_number", "gpu_instance", "pcie_replays", "remapped_rows"), _COUNT_32),
}
"""By a field's name, or else by the unit that ends it."""


def within_bounds(fields: dict[str, Any]) -> dict[str, Any]:
    kept = dict(fields)
    for name, value in fields.items():
        if not (bounds := _BOUNDS.get(name) or _BOUNDS.get(name.rpartition("_")[2])):
            continue
        least, most = bounds
        if isinstance(value, dict):
            kept[name] = {key: number for key, number in value.items() if least <= number <= most}
        elif not least <= value <= most:
            del kept[name]
    return kept
