"""The kernels that treat each row alone: norms, activations, RoPE with the cache write, and the draw of a token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels.reference import SPLITMIX, Norm

_SPAN = 1024  # columns for one program
_GAMMA, _FIRST_MIX, _SECOND_MIX = map(tl.constexpr, SPLITMIX)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    x, width = x.contiguous(), x.shape[-1]
    out, span = torch.empty_like(x), triton.next_power_of_2(width)
    warps = min(16, max(1, span // 512))
    _normalize[(x.numel() // width,)](out, x, norm.values, norm.eps, width, len(norm.values) > 1, span, num_warps=warps)
    return out


@triton.jit
def _normalize(
    out: tl.tensor,
    x: tl.tensor,
    values: tl.tensor,
    eps: tl.tensor,
    width: tl.constexpr,
    centres: tl.constexpr,
    span: tl.constexpr,
) -> None:
    columns, start = tl.arange(0, span), tl.program_id(0).to(tl.int64) * width
    inside = columns < width
    row = tl.load(x + start + columns, inside, 0).to(tl.float32)
    if centres:
        row = tl.where(inside, row - tl.sum(row) / width, 0)
    row *= tl.rsqrt(tl.sum(row * row) / width + eps) * tl.load(values + columns, inside).to(tl.float32)
    if centres:
        row += tl.load(values + width + columns, inside).to(tl.float32)
    tl.store(out + start + columns, row, inside)


def activate(x: Tensor, activation: str) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] // (2 if activation == "swiglu" else 1))
    _activate[(len(x), triton.cdiv(out.shape[1], _SPAN))](out, x, x.shape[1], out.shape[1], activation, _SPAN)
    return out


@triton.jit
def _activate(
    out: tl.tensor,
    x: tl.tensor,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    activation: tl.constexpr,
    span: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * span + tl.arange(0, span)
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


def rotate(qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int, cache: tuple[Tensor, Tensor, Tensor] | None) -> None:
    """Turns queries and keys in place. With a cache's keys, values and slots, keys and values go there."""
    rows, heads, head_dim = qkv.shape
    keys, values, slots = cache or (None, None, None)
    stores_values = bool(cache and cache[0].data_ptr() != cache[1].data_ptr())  # a latent cache has only keys
    span = triton.next_power_of_2(head_dim)
    together = max(1, _SPAN // span)
    _rotate[(rows, triton.cdiv(heads - kv_heads * (not stores_values), together))](
        *(qkv, cos.contiguous(), sin.contiguous(), keys, values, slots),
        *(heads, kv_heads, head_dim, cos.shape[1], stores_values, together, span),
    )


@triton.jit
def _rotate(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    head_dim: tl.constexpr,
    pairs: tl.constexpr,
    stores_values: tl.constexpr,
    together: tl.constexpr,
    span: tl.constexpr,
) -> None:
    """Each dimension is read and written by one thread, which also takes the dimension that it turns with."""
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, span)[None, :]
    head = tl.program_id(1) * together + tl.arange(0, together)[:, None]
    first_key, first_value = heads - 2 * kv_heads, heads - kv_heads
    places = qkv + (row * heads + head) * head_dim + dims
    turns = (head < first_value) & (dims < pairs)
    along = tl.load(cos + row * pairs + dims, dims < pairs, 0)
    across = tl.load(sin + row * pairs + dims, dims < pairs, 0)
    first, second = tl.load(places, turns, 0).to(tl.float32), tl.load(places + pairs, turns, 0).to(tl.float32)
    first, second = first * along - second * across, second * along + first * across
    tl.store(places, first, turns)
    tl.store(places + pairs, second, turns)

    if slots is not None:
        entry = tl.load(slots + row).to(tl.int64) * kv_heads * head_dim + dims
        is_key, key = (head >= first_key) & (head < first_value), keys + entry + (head - first_key) * head_dim
        tl.store(key, first, is_key & turns)
        tl.store(key + pairs, second, is_key & turns)
        stays = is_key & (dims >= 2 * pairs) & (dims < head_dim)
        tl.store(key, tl.load(places, stays), stays)
        if stores_values:
            is_value = (head >= first_value) & (head < heads) & (dims < head_dim)
            tl.store(values + entry + (head - first_value) * head_dim, tl.load(places, is_value), is_value)


def race(weights: Tensor, keys: Tensor) -> Tensor:
    speeds = torch.empty_like(weights, memory_format=torch.contiguous_format)
    _race[(len(weights), triton.cdiv(weights.shape[1], _SPAN))](
        speeds, weights.contiguous(), keys, weights.shape[1], _SPAN
    )
    return speeds.argmax(dim=-1)


@triton.jit
def _race(speeds: tl.tensor, weights: tl.tensor, keys: tl.tensor, vocabulary: tl.tensor, span: tl.constexpr) -> None:
    row, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1) * span + tl.arange(0, span)
    state = tl.load(keys + row) + tokens.to(tl.int64) * _GAMMA
    state = (state ^ ((state >> 30) & (2**34 - 1))) * _FIRST_MIX
    state = (state ^ ((state >> 27) & (2**37 - 1))) * _SECOND_MIX
    chance = (((state >> 24) & (2**40 - 1)).to(tl.float32) + 0.5) * 2.0**-40
    # Winners have small chances, of which float32's 1 - chance would keep few digits.
    series = chance * (1 + chance * (1 / 2 + chance * (1 / 3 + chance / 4)))
    wait = tl.where(chance < 1 / 32, series, -tl.log(tl.maximum(1 - chance, 2.0**-24)))
    places, inside = row * vocabulary + tokens, tokens < vocabulary
    tl.store(speeds + places, tl.load(weights + places, inside, 0) / wait, inside)
