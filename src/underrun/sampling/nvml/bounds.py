"""What a reading can be. A failing GPU or driver answers success with values far outside this."""

from typing import Any

_RATIO = 0, 1
_CELSIUS = -100, 200
_WATTS = 0, 20_000
_HERTZ = 0, 50e9
# A counter with all its bits set is a failed read.
_COUNT_32 = 0, 2**32 - 2
_COUNT_64 = 0, 2**63 - 2

_BOUNDS: dict[str, tuple[float, float]] = {
    "memory_utilization_ratio": _RATIO,
    "encoder_utilization_ratio": _RATIO,
    "decoder_utilization_ratio": _RATIO,
    "sm_activity_ratio": _RATIO,
    "sm_occupancy_ratio": _RATIO,
    "tensor_activity_ratio": _RATIO,
    "dram_activity_ratio": _RATIO,
    "fan_speed_ratio": (0, 2),  # Of a rated speed, which a fan may exceed.
    "temperature_celsius": _CELSIUS,
    "memory_temperature_celsius": _CELSIUS,
    "power_watts": _WATTS,
    "power_limit_watts": _WATTS,
    "energy_joules": (0, 1e13),
    "sm_clock_hertz": _HERTZ,
    "memory_clock_hertz": _HERTZ,
    "minor_number": _COUNT_32,
    "gpu_instance": _COUNT_32,
    "pcie_replays": _COUNT_32,
    "remapped_rows": _COUNT_32,
    "ecc_errors": _COUNT_64,
    "nvlink_transmitted_bytes": _COUNT_64,
    "nvlink_received_bytes": _COUNT_64,
}


def possible(fields: dict[str, Any]) -> dict[str, Any]:
    """Without the values that are out of bounds. Memory and utilization check their own."""
    kept = dict(fields)
    for name in fields.keys() & _BOUNDS.keys():
        value, (least, most) = fields[name], _BOUNDS[name]
        if isinstance(value, dict):
            kept[name] = {key: number for key, number in value.items() if least <= number <= most}
        elif not least <= value <= most:
            del kept[name]
    return kept
