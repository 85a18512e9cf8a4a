"""Products with quantized weights. A few rows unpack them in registers. Many unpack them once, for cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from chiasm_kernels.quantized import QuantizedWeight

FEW_ROWS = 64
_COLUMNS = 32  # of the output, for one program: narrow, so that even the smallest layer fills the GPU


def multiply(x: Tensor, matrix: QuantizedWeight, bias: Tensor | None) -> Tensor:
    x, (outputs, inputs) = x.contiguous(), matrix.shape
    depth = 64 if x.itemsize > 2 or matrix.run == 64 else 128
    shared = (*matrix[:3], outputs, inputs, matrix.run, matrix.bits, _COLUMNS, depth)
    if len(x) > FEW_ROWS:
        weight = x.new_empty(outputs, inputs)
        _widen[(triton.cdiv(outputs, _COLUMNS), triton.cdiv(inputs, depth))](weight, *shared)
        return functional.linear(x, weight, bias)
    out = x.new_empty(len(x), outputs)
    _multiply[(triton.cdiv(outputs, _COLUMNS),)](out, x, bias, len(x), 16 if len(x) <= 16 else FEW_ROWS, *shared)
    return out


@triton.jit
def _unpack(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    inputs: tl.constexpr,
    run: tl.constexpr,
    bits: tl.constexpr,
    depth: tl.constexpr,
) -> tl.tensor:
    """Float32 [rows, depth], from the column `first`. Beyond the last column it is finite."""
    width: tl.constexpr = inputs * bits // 8
    columns = first * bits // 8 + tl.arange(0, depth * bits // 8)[None, :]
    packed = tl.load(codes + rows.to(tl.int64) * width + columns, columns < width, 0)
    if run % depth == 0 or run >= inputs:
        runs = rows * tl.cdiv(inputs, run) + first // run
    else:
        runs = rows * tl.cdiv(inputs, run) + tl.minimum(first + tl.arange(0, depth), inputs - 1)[None, :] // run
    if bits == 4:
        numbers = tl.interleave(packed & 15, packed >> 4).to(tl.float32) - tl.load(zeros + runs).to(tl.float32)
    else:  # in a float16, the same fields read 256 times smaller; sm_80 has no FP8 type
        half = ((packed.to(tl.uint16) & 0x80) << 8) | ((packed.to(tl.uint16) & 0x7F) << 7)
        numbers = half.to(tl.float16, bitcast=True).to(tl.float32) * 256
    return numbers * tl.load(scales + runs)


@triton.jit
def _widen(
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.constexpr,
    run: tl.constexpr,
    bits: tl.constexpr,
    height: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    rows, first = tl.program_id(0) * height + tl.arange(0, height)[:, None], tl.program_id(1) * depth
    weights = _unpack(codes, scales, zeros, tl.minimum(rows, outputs - 1), first, inputs, run, bits, depth)
    columns = first + tl.arange(0, depth)[None, :]
    tl.store(out + rows.to(tl.int64) * inputs + columns, weights, (rows < outputs) & (columns < inputs))


@triton.jit(do_not_specialize=["count"])
def _multiply(
    out: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    band: tl.constexpr,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.constexpr,
    run: tl.constexpr,
    bits: tl.constexpr,
    height: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    rows, columns = tl.arange(0, band)[:, None], tl.program_id(0) * height + tl.arange(0, height)
    own = tl.minimum(columns, outputs - 1)
    sums = tl.zeros([band, height], tl.float32)
    for first in range(0, inputs, depth):
        depths = first + tl.arange(0, depth)[None, :]
        left = tl.load(x + rows * inputs + depths, (rows < count) & (depths < inputs), 0)
        weights = _unpack(codes, scales, zeros, own[:, None], first, inputs, run, bits, depth)
        sums = tl.dot(left, weights.to(left.dtype).T, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + own).to(tl.float32)[None, :]
    tl.store(out + rows * outputs + columns[None, :], sums, (rows < count) & (columns < outputs)[None, :])
