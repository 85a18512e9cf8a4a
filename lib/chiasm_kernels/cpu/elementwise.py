"""Norms and activations: plain loops that LLVM turns into vector code."""

import numpy as np

from chiasm_kernels.cpu.jit import Floats, helper, kernel, threaded_kernel
from chiasm_kernels.cpu.team import on_every_thread

_ONE = np.float32(1)

# exp() is 0 below this, so that no later product falls among the slow subnormal numbers.
_EXP_FLOOR = np.float32(-60)
_EXP_CEILING = np.float32(80)
_LOG2_E = np.float32(1 / np.log(2))
# Taylor's series of 2**r for |r| <= 1/2, highest power first.
_POWER_SERIES = tuple(np.float32(np.log(2) ** n / np.prod(np.arange(1, n + 1))) for n in range(7, -1, -1))

_GELU_LINEAR = np.float32(2 * np.sqrt(2 / np.pi))
_GELU_CUBIC = np.float32(_GELU_LINEAR * 0.044715)


@helper
def exp(x: np.float32) -> np.float32:
    """Unlike libm's, this one vectorises."""
    power = min(max(x, _EXP_FLOOR), _EXP_CEILING) * _LOG2_E
    whole = np.rint(power)
    series = np.float32(0)
    for coefficient in _POWER_SERIES:
        series = series * (power - whole) + coefficient
    scale = np.int32((np.int32(whole) + 127) << 23).view(np.float32)
    return series * scale if x > _EXP_FLOOR else np.float32(0)


@helper
def maximum(values: Floats) -> np.float32:
    """Compares as integers, ordered like the floats, because a float maximum does not vectorise."""
    best = np.int32(-(2**31))
    for i in range(len(values)):
        bits = np.float32(values[i]).view(np.int32)
        best = max(best, np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF)))
    return np.int32(best ^ ((best >> 31) & 0x7FFFFFFF)).view(np.float32)


@helper
def exponentiate(values: Floats, scale: np.float32) -> np.float32:
    """Turn scores into softmax weights in place, the largest 1, and return their sum."""
    peak = maximum(values)
    total = np.float32(0)
    for i in range(len(values)):
        weight = exp((values[i] - peak) * scale)
        values[i] = weight
        total += weight
    return total


@kernel
def rms_norm(out: Floats, x: Floats, weight: Floats, eps: float) -> None:
    rows, width = x.shape
    for row in range(rows):
        squares = np.float32(0)
        for i in range(width):
            squares += x[row, i] * x[row, i]
        scale = np.float32(1 / np.sqrt(squares / width + eps))
        for i in range(width):
            out[row, i] = x[row, i] * scale * weight[i]


@kernel
def swiglu(out: Floats, gate_up: Floats) -> None:
    for row in range(len(out)):
        gate, up = gate_up[row], gate_up[row, out.shape[1] :]
        for i in range(len(up)):
            out[row, i] = gate[i] * up[i] / (_ONE + exp(-gate[i]))


@threaded_kernel
def gelu_tanh(x: Floats) -> None:
    on_every_thread(_gelu_tanh_share, (x,))


@helper
def _gelu_tanh_share(thread: int, threads: int, x: Floats) -> None:
    for row in range(len(x) * thread // threads, len(x) * (thread + 1) // threads):
        for i in range(x.shape[1]):
            value = x[row, i]
            x[row, i] = value / (_ONE + exp(-value * (_GELU_LINEAR + _GELU_CUBIC * value * value)))
