"""Norms, activations and softmax, on one row or one vector."""

import math

import numpy as np

from chiasm_kernels.cpu.jit import LANES, Floats, Stored, helper, kernel
from chiasm_kernels.cpu.vector import (
    Vector,
    exp2,
    larger,
    load,
    load_within,
    magnitude,
    peak,
    spread,
    store,
    store_within,
    total,
)

LOG2_E = 1 / math.log(2)
LINEAR, SWIGLU, GELU_TANH, GELU, QUICK_GELU = range(5)
ACTIVATIONS = {"": LINEAR, "swiglu": SWIGLU, "gelu_pytorch_tanh": GELU_TANH, "gelu": GELU, "quick_gelu": QUICK_GELU}

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715
_LOWEST_SIGMOID_INPUT = -60.0
# erfc within 1.5e-7, from Abramowitz and Stegun, 7.1.26.
_ERFC_SLOPE = 0.3275911 / math.sqrt(2)
_ERFC_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


@helper
def times_sigmoid(value: Vector, gate: Vector) -> Vector:
    return value / (1.0 + exp2(larger(_LOWEST_SIGMOID_INPUT, gate) * -LOG2_E))


@helper
def activate(value: Vector, activation: int) -> Vector:
    if activation == GELU:
        step, series = 1.0 / (1.0 + _ERFC_SLOPE * magnitude(value)), spread(0)
        for coefficient in _ERFC_SERIES:
            series = (series + coefficient) * step
        return larger(0, value) - 0.5 * magnitude(value) * series * exp2(value * value * (-LOG2_E / 2))
    slope = spread(1.702) if activation == QUICK_GELU else _GELU_LINEAR + _GELU_CUBIC * (value * value)
    return times_sigmoid(value, value * slope)


@helper
def softmax_weights(weights: Stored, scores: Floats, length: int, scale: float) -> float:
    """Turns scores[:length] into weights, the largest 1, and returns their sum. Both need a vector's room more."""
    store(scores, (length,), -np.inf)
    best = other = spread(-np.inf)
    for i in range(0, length, 2 * LANES):  # two chains, as each comparison waits for the last
        best, other = larger(best, load(scores, (i,))), larger(other, load(scores, (min(i + LANES, length),)))
    top, sums = spread(peak(larger(best, other))), spread(0)
    for i in range(0, length, LANES):
        weight = exp2((load(scores, (i,)) - top) * (scale * LOG2_E), weights)
        store(weights, (i,), weight)
        sums += weight
    return float(total(sums))


@helper
def normalize(out: Floats, x: Floats, norm: Floats, eps: float) -> None:
    """`norm` has a row of weights, and for a LayerNorm one of biases."""
    width, is_centered = len(x), len(norm) > 1
    sums = squares = spread(0)
    for i in range(0, width * is_centered, LANES):
        sums += load_within(x, (i,))
    mean = total(sums) / width
    for i in range(0, width, LANES):
        store_within(out, (i,), load_within(x, (i,)) - mean)
        centered = load_within(out, (i,))
        squares += centered * centered
    scale = 1 / math.sqrt(total(squares) / width + eps)
    for i in range(0, width, LANES):
        value = load_within(out, (i,)) * scale * load_within(norm, (0, i))
        store_within(out, (i,), value + load_within(norm, (1, i)) if is_centered else value)


@kernel
def normalize_rows(out: Floats, x: Floats, norm: Floats, eps: float) -> None:
    for row in range(len(x)):
        normalize(out[row], x[row], norm, eps)
