"""Triton kernels that work on each row independently: norms, activations, RoPE with the KV cache write, sampling."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels.reference import SPLITMIX, Norm

_BLOCK = 1024  # columns for one program
_GAMMA, _FIRST_MIX, _SECOND_MIX = map(tl.constexpr, SPLITMIX)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    x, width = x.contiguous(), x.shape[-1]
    out, block = torch.empty_like(x), triton.next_power_of_2(width)
    warps = min(16, max(1, block // 512))
    _normalize[(x.numel() // width,)](
        out, x, norm.params, norm.eps, width, len(norm.params) > 1, block, num_warps=warps
    )
    return out


@triton.jit
def _normalize(
    out: tl.tensor,
    x: tl.tensor,
    affine: tl.tensor,
    eps: tl.tensor,
    width: tl.constexpr,
    is_layer_norm: tl.constexpr,
    block: tl.constexpr,
) -> None:
    columns, start = tl.arange(0, block), tl.program_id(0).to(tl.int64) * width
    inside = columns < width
    row = tl.load(x + start + columns, inside, 0).to(tl.float32)
    if is_layer_norm:
        row = tl.where(inside, row - tl.sum(row) / width, 0)
    row *= tl.rsqrt(tl.sum(row * row) / width + eps) * tl.load(affine + columns, inside).to(tl.float32)
    if is_layer_norm:
        row += tl.load(affine + width + columns, inside).to(tl.float32)
    tl.store(out + start + columns, row, inside)


def activate(x: Tensor, activation: str) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] // (2 if activation == "swiglu" else 1))
    _activate[(len(x), triton.cdiv(out.shape[1], _BLOCK))](out, x, x.shape[1], out.shape[1], activation, _BLOCK)
    return out


@triton.jit
def _activate(
    out: tl.tensor,
    x: tl.tensor,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    activation: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < outputs
    value = tl.load(x + row * inputs + columns, inside, 0).to(tl.float32)
    if activation == "swiglu":
        gate = tl.sigmoid(value) * tl.load(x + row * inputs + outputs + columns, inside, 0).to(tl.float32)
    elif activation == "gelu":
        gate = 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
    elif activation == "gelu_pytorch_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        gate = tl.sigmoid(1.5957691216057308 * (value + 0.044715 * value * value * value))
    else:
        tl.static_assert(activation == "quick_gelu")
        gate = tl.sigmoid(1.702 * value)
    tl.store(out + row * outputs + columns, value * gate, inside)


def apply_rope(
    qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int, cache: tuple[Tensor, Tensor, Tensor] | None
) -> None:
    """Applies RoPE in place to the queries and keys of `qkv`, [rows, heads + 2 * kv_heads, head_dim].

    If `cache` is given, as (keys, values, slot_mapping), the keys and values are also written to it.
    """
    rows, heads, head_dim = qkv.shape
    keys, values, slot_mapping = cache or (None, None, None)
    stores_values = bool(cache and cache[0].data_ptr() != cache[1].data_ptr())  # a latent cache has only keys
    block = triton.next_power_of_2(head_dim)
    block_heads = max(1, _BLOCK // block)
    used_heads = heads if stores_values else heads - kv_heads
    _apply_rope[(rows, triton.cdiv(used_heads, block_heads))](
        *(qkv, cos.contiguous(), sin.contiguous(), keys, values, slot_mapping),
        *(heads, kv_heads, head_dim, cos.shape[1], stores_values, block_heads, block),
    )


@triton.jit
def _apply_rope(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slot_mapping: tl.tensor,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    head_dim: tl.constexpr,
    pairs: tl.constexpr,
    stores_values: tl.constexpr,
    block_heads: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Rotates `block_heads` heads of one row. One thread reads and writes both dimensions of a pair, so none race."""
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, block)[None, :]
    head = tl.program_id(1) * block_heads + tl.arange(0, block_heads)[:, None]
    first_key, first_value = heads - 2 * kv_heads, heads - kv_heads
    addresses = qkv + (row * heads + head) * head_dim + dims
    is_rotated = (head < first_value) & (dims < pairs)
    cosine = tl.load(cos + row * pairs + dims, dims < pairs, 0)
    sine = tl.load(sin + row * pairs + dims, dims < pairs, 0)
    first, second = (
        tl.load(addresses, is_rotated, 0).to(tl.float32),
        tl.load(addresses + pairs, is_rotated, 0).to(tl.float32),
    )
    first, second = first * cosine - second * sine, second * cosine + first * sine
    tl.store(addresses, first, is_rotated)
    tl.store(addresses + pairs, second, is_rotated)

    if slot_mapping is not None:
        entry = tl.load(slot_mapping + row).to(tl.int64) * kv_heads * head_dim + dims
        is_key, key = (head >= first_key) & (head < first_value), keys + entry + (head - first_key) * head_dim
        tl.store(key, first, is_key & is_rotated)
        tl.store(key + pairs, second, is_key & is_rotated)
        is_unrotated = is_key & (dims >= 2 * pairs) & (dims < head_dim)
        tl.store(key, tl.load(addresses, is_unrotated), is_unrotated)
        if stores_values:
            is_value = (head >= first_value) & (head < heads) & (dims < head_dim)
            tl.store(values + entry + (head - first_value) * head_dim, tl.load(addresses, is_value), is_value)


def gumbel_argmax(probs: Tensor, keys: Tensor) -> Tensor:
    """Implements `Kernels.gumbel_argmax`."""
    ratios = torch.empty_like(probs, memory_format=torch.contiguous_format)
    _gumbel_ratios[(len(probs), triton.cdiv(probs.shape[1], _BLOCK))](
        ratios, probs.contiguous(), keys, probs.shape[1], _BLOCK
    )
    return ratios.argmax(dim=-1)


@triton.jit
def _gumbel_ratios(
    ratios: tl.tensor, probs: tl.tensor, keys: tl.tensor, vocab_size: tl.tensor, block: tl.constexpr
) -> None:
    """Divides each token's probability by its exponential noise, -log(1 - uniform)."""
    row, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    state = tl.load(keys + row) + tokens.to(tl.int64) * _GAMMA
    state = (state ^ ((state >> 30) & (2**34 - 1))) * _FIRST_MIX
    state = (state ^ ((state >> 27) & (2**37 - 1))) * _SECOND_MIX
    uniform = (((state >> 24) & (2**40 - 1)).to(tl.float32) + 0.5) * 2.0**-40
    # Winners have a small `uniform`, of which 1 - uniform would keep few digits in float32. So those use a series.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    noise = tl.where(uniform < 1 / 32, series, -tl.log(tl.maximum(1 - uniform, 2.0**-24)))
    offsets, inside = row * vocab_size + tokens, tokens < vocab_size
    tl.store(ratios + offsets, tl.load(probs + offsets, inside, 0) / noise, inside)
