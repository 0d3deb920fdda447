"""Random damage to well-formed messages, and to their bytes."""

import json

from underrun import protocol

ODD_VALUES = (
    None, True, False, 0, 1, -1, 3, 2**31, 2**53, 2**63 - 1, 2**64, -(2**62), 10**400,
    0.5, -2.5, 1e-29, 1e-320, 1e18, 1e308, float("nan"), float("inf"),
    "", "0", "-1", "\0", "\n", '"\\', "\x1b[2J", "\ud800", "\u00b2", "\U0001f600", "%s{}", "../..",
    "9" * 256, "x" * 5000, [], [[]], [-1] * 15, {}, {"": 0}, {'a"\n': 1},
)  # fmt: skip


def mutate(value, chance):
    """A copy with one thing in it replaced, dropped, renamed or repeated."""
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.05:
        alike = [odd for odd in ODD_VALUES if type(odd) is type(value)]
        return chance.choice(alike if alike and chance.random() < 0.7 else ODD_VALUES)
    copy = value.copy()
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.85:
        copy[key] = mutate(value[key], chance)
    elif chance.random() < 0.5:
        del copy[key]
    elif isinstance(value, dict):
        copy[str(chance.choice(ODD_VALUES))] = copy.pop(key)
    else:
        copy.insert(key, value[key])
    return copy


def encode(message):
    return protocol.frame(protocol.MESSAGE, json.dumps(message).encode())


def garble(data, chance):
    at = chance.randrange(len(data))
    return data[:at] + chance.randbytes(chance.randrange(4)) + data[at + chance.randrange(4) :]
