"""Matmuls with quantized weights.

For a few input rows, one fused kernel dequantizes the weights in registers. For many, the weights are dequantized once
and cuBLAS does the matmul.
"""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from chiasm_kernels.quantized import QuantizedWeight

MAX_FUSED_ROWS = 64
_BLOCK_N = 32  # output columns per program: few, so that even the smallest layer fills the GPU


def matmul(x: Tensor, matrix: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """Returns `x @ matrix.T + bias`, from [rows, inputs] to [rows, outputs]."""
    x, (outputs, inputs) = x.contiguous(), matrix.shape
    block_k = 64 if x.itemsize > 2 or matrix.group_size == 64 else 128
    shared = (
        matrix.codes,
        matrix.scales,
        matrix.zeros,
        outputs,
        inputs,
        matrix.group_size,
        matrix.bits,
        _BLOCK_N,
        block_k,
    )
    if len(x) > MAX_FUSED_ROWS:
        weight = x.new_empty(outputs, inputs)
        _dequantize[(triton.cdiv(outputs, _BLOCK_N), triton.cdiv(inputs, block_k))](weight, *shared)
        return functional.linear(x, weight, bias)
    out = x.new_empty(len(x), outputs)
    _matmul[(triton.cdiv(outputs, _BLOCK_N),)](out, x, bias, len(x), 16 if len(x) <= 16 else MAX_FUSED_ROWS, *shared)
    return out


@triton.jit
def _dequantize_block(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    inputs: tl.constexpr,
    group_size: tl.constexpr,
    bits: tl.constexpr,
    block_k: tl.constexpr,
) -> tl.tensor:
    """Returns float32 [len(rows), block_k] of the weight, from column `first`. Past the last column it is finite."""
    width: tl.constexpr = inputs * bits // 8
    columns = first * bits // 8 + tl.arange(0, block_k * bits // 8)[None, :]
    packed = tl.load(codes + rows.to(tl.int64) * width + columns, columns < width, 0)
    if group_size % block_k == 0 or group_size >= inputs:
        groups = rows * tl.cdiv(inputs, group_size) + first // group_size
    else:
        groups = (
            rows * tl.cdiv(inputs, group_size)
            + tl.minimum(first + tl.arange(0, block_k), inputs - 1)[None, :] // group_size
        )
    if bits == 4:
        numbers = tl.interleave(packed & 15, packed >> 4).to(tl.float32) - tl.load(zeros + groups).to(tl.float32)
    else:  # sm_80 has no FP8 type, so the bits move into a float16, where they read 256 times smaller
        half = ((packed.to(tl.uint16) & 0x80) << 8) | ((packed.to(tl.uint16) & 0x7F) << 7)
        numbers = half.to(tl.float16, bitcast=True).to(tl.float32) * 256
    return numbers * tl.load(scales + groups)


@triton.jit
def _dequantize(
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.constexpr,
    group_size: tl.constexpr,
    bits: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
) -> None:
    """Writes one [block_n, block_k] block of the dequantized weight to `out`, [outputs, inputs]."""
    rows, first = tl.program_id(0) * block_n + tl.arange(0, block_n)[:, None], tl.program_id(1) * block_k
    weights = _dequantize_block(
        codes, scales, zeros, tl.minimum(rows, outputs - 1), first, inputs, group_size, bits, block_k
    )
    columns = first + tl.arange(0, block_k)[None, :]
    tl.store(out + rows.to(tl.int64) * inputs + columns, weights, (rows < outputs) & (columns < inputs))


@triton.jit(do_not_specialize=["count"])
def _matmul(
    out: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    block_m: tl.constexpr,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.constexpr,
    group_size: tl.constexpr,
    bits: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
) -> None:
    """Computes `block_n` output columns for all `count` rows of `x`, which are at most `block_m`."""
    rows, columns = tl.arange(0, block_m)[:, None], tl.program_id(0) * block_n + tl.arange(0, block_n)
    own = tl.minimum(columns, outputs - 1)
    sums = tl.zeros([block_m, block_n], tl.float32)
    for first in range(0, inputs, block_k):
        depths = first + tl.arange(0, block_k)[None, :]
        left = tl.load(x + rows * inputs + depths, (rows < count) & (depths < inputs), 0)
        weights = _dequantize_block(codes, scales, zeros, own[:, None], first, inputs, group_size, bits, block_k)
        sums = tl.dot(left, weights.to(left.dtype).T, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + own).to(tl.float32)[None, :]
    tl.store(out + rows * outputs + columns[None, :], sums, (rows < count) & (columns < outputs)[None, :])
