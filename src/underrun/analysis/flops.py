"""The arithmetic of an op, from the shapes of its inputs."""

from collections.abc import Callable
from functools import lru_cache
from math import nan, prod
from typing import Any

import msgspec

# Shapes and the values of scalar arguments come straight from JSON, in each op's order.
_Formula = Callable[[Any, Any], float]
_MAX_FLOPS = 1e30
_BACKENDS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_ATTENTION = [f"aten::_scaled_dot_product_{backend}" for backend in _BACKENDS]
# The backward pass of fused attention makes five matrix products to the forward's two.
_ATTENTION_BACKWARD = 2.5


def _product(first: int) -> _Formula:
    return lambda dims, _: 2 * prod(map(float, dims[first])) * float(dims[first + 1][-1])


def _convolution(dims: Any, values: Any) -> float:
    (batch, _, *extent), weight = dims[0], dims[1]
    if values[6] != "True":  # A transposed convolution applies the weights once per input.
        stride, padding, dilation = (_per_axis(values[i], len(extent)) for i in (3, 4, 5))
        extent = [
            (size + 2 * padding[axis] - dilation[axis] * (weight[2 + axis] - 1) - 1) // stride[axis]
            + 1
            for axis, size in enumerate(extent)
        ]
    return 2 * prod(map(float, [batch, *extent, *weight]))


def _convolution_backward(dims: Any, values: Any) -> float:
    batch, _, *extent = dims[1] if values[7] == "True" else dims[0]
    gradients: int = values[10].strip("[]").split(", ")[:2].count("True")
    return gradients * 2 * prod(map(float, [batch, *extent, *dims[2]]))


def _per_axis(text: str, axes: int) -> list[int]:
    numbers = msgspec.json.decode(text, type=list[int])
    return numbers * axes if len(numbers) == 1 else numbers


def _attention(first: int, factor: float) -> _Formula:
    def formula(dims: Any, _: Any) -> float:
        query, key, value = ([float(n) for n in shape] for shape in dims[first : first + 3])
        return factor * 2 * prod(query[:-1]) * key[-2] * (query[-1] + value[-1])

    return formula


# None of these calls another, so their sum counts each piece of arithmetic once.
FORMULAS: dict[str, _Formula] = {
    "aten::mm": _product(0),
    "aten::bmm": _product(0),
    "aten::_scaled_mm": _product(0),
    "aten::addmm": _product(1),
    "aten::baddbmm": _product(1),
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    **{name: _attention(0, 1) for name in _ATTENTION},
    **{f"{name}_backward": _attention(1, _ATTENTION_BACKWARD) for name in _ATTENTION},
}


@lru_cache(maxsize=4096)
def of_op(name: str, dims: bytes, values: bytes) -> float:
    """FLOPs from an op's `Input Dims` and `Concrete Inputs`, or NaN where they do not tell."""
    try:
        shapes = msgspec.json.decode(dims, type=list[list[int]])
        count = FORMULAS[name](shapes, msgspec.json.decode(values or b"[]", type=list[str]))
    except (msgspec.DecodeError, ValueError, LookupError, ArithmeticError):
        return nan
    return count if 0 <= count < _MAX_FLOPS else nan
