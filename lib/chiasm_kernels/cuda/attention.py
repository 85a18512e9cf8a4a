"""One FlashAttention-style Triton kernel for prefill, decode and vision towers.

A program takes `block_m` (token, query head) pairs of one KV head, so grouped queries share each read of keys and
values, and keeps an online softmax over them. When a decode step would leave most of the GPU idle, each context is
split among several programs, and a second kernel merges their results (as in Flash-Decoding).
"""

import math
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels.cuda.rows import apply_rope
from chiasm_kernels.reference import LayerCache, PagedBatch
from chiasm_kernels.transfers import upload

_TARGET_PROGRAMS = 512  # about four for each multiprocessor of an H100
_MAX_SPLITS = 32


class _LaunchConfig(NamedTuple):
    block_m: int  # queries per program
    block_n: int  # keys per loop iteration
    warps: int
    stages: int


# Keyed by the most bytes that a padded head may have. Each fits the 99 KiB of shared memory that a 24 GB card has.
_LAUNCH_CONFIGS = {
    128: _LaunchConfig(128, 64, 4, 3),
    256: _LaunchConfig(128, 64, 8, 2),
    512: _LaunchConfig(32, 32, 4, 2),
    4096: _LaunchConfig(16, 16, 8, 1),
}


class TritonLayerCache(LayerCache):
    """One layer's KV cache. The decodes at the start of a batch and its other sequences get a launch each."""

    def attend(self, qkv: Tensor, cos: Tensor, sin: Tensor, batch: PagedBatch) -> Tensor:
        qkv, (_, block_size, kv_heads, head_dim) = qkv.contiguous(), self._keys.shape
        apply_rope(qkv, cos, sin, kv_heads, (self._keys, self._values, batch.slot_mapping))
        out = qkv.new_empty(len(qkv), qkv.shape[1] - 2 * kv_heads, head_dim)
        kv = _KeysAndValues(self._keys, self._values, batch.context_lengths, batch.block_tables, block_size)
        if batch.num_decodes:
            splits = min(_MAX_SPLITS, triton.cdiv(_TARGET_PROGRAMS, batch.num_decodes * kv_heads))
            _launch(out, qkv, kv, batch.cu_seqlens_q, range(batch.num_decodes), 1, splits)
        if rest := range(batch.num_decodes, len(batch.context_lengths)):
            _launch(out, qkv, kv, batch.cu_seqlens_q, rest, batch.max_query_len or len(qkv), 1)
        return out.flatten(1)


def full_attention(qkv: Tensor, lengths: list[int], cos: Tensor, sin: Tensor) -> Tensor:
    """Implements `Kernels.full_attention`, reading keys and values straight from `qkv`."""
    qkv = qkv.contiguous()
    out, heads = qkv.new_empty(len(qkv), *qkv.shape[2:]), qkv.flatten(1, 2)
    if cos.shape[1]:
        apply_rope(heads, cos, sin, qkv.shape[2], None)
    cu_seqlens_q = _cu_seqlens(tuple(lengths), qkv.device)
    _launch(out, heads, _KeysAndValues(qkv[:, 1], qkv[:, 2]), cu_seqlens_q, range(len(lengths)), max(lengths), 1)
    return out.flatten(1)


@lru_cache(maxsize=4)
def _cu_seqlens(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return upload(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)


class _KeysAndValues(NamedTuple):
    """Where attention reads keys and values from.

    With block tables, that is a paged KV cache, and attention is causal. Without, a sequence's keys and values are its
    own rows, and there is no mask.
    """

    keys: Tensor  # [..., kv_heads, head_dim]
    values: Tensor
    lengths: Tensor | None = None
    tables: Tensor | None = None
    block_size: int = 1


def _launch(
    out: Tensor,
    qkv: Tensor,
    kv: _KeysAndValues,
    cu_seqlens_q: Tensor,
    sequences: range,
    max_query_len: int,
    splits: int,
) -> None:
    """Launches attention for a range of sequences, writing to `out`, [rows, heads, head_dim].

    `max_query_len` is the most rows that one of them has. `splits` may exceed 1 only for decodes at the start of the
    batch.
    """
    (_, heads, head_dim), kv_heads = out.shape, kv.keys.shape[-2]
    block_d, group = max(16, triton.next_power_of_2(head_dim)), heads // kv_heads
    head_bytes = block_d * out.itemsize
    block_m, block_n, warps, stages = next(each for limit, each in _LAUNCH_CONFIGS.items() if head_bytes <= limit)
    if max_query_len == 1:
        block_m = min(block_m, max(16, triton.next_power_of_2(group)))
        warps = 4 if block_d <= 256 else 8
    parts, scores = out, None
    if splits > 1:
        parts = out.new_empty(len(sequences), heads, splits, head_dim, dtype=torch.float32)
        scores = parts.new_empty(parts.shape[:3])
    _attend[(len(sequences) * triton.cdiv(max_query_len * group, block_m), kv_heads, splits)](
        *(parts, scores, qkv, kv.keys, kv.values, cu_seqlens_q, kv.lengths, kv.tables),
        *(0 if kv.tables is None else kv.tables.stride(0), sequences.start, len(sequences)),
        *(math.log2(math.e) / math.sqrt(head_dim), kv.keys.stride(-3), kv.block_size),
        *(kv_heads, group, head_dim, block_d, block_m, block_n),
        num_warps=warps,
        num_stages=stages,
    )
    if splits > 1:
        _merge[(len(sequences) * heads,)](out, parts, scores, splits, head_dim, block_d, _MAX_SPLITS)


@triton.jit(do_not_specialize=["table_width", "first_sequence", "sequences"])
def _attend(
    out: tl.tensor,
    split_scores: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cu_seqlens_q: tl.tensor,
    lengths: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    first_sequence: tl.tensor,
    sequences: tl.tensor,
    scale: tl.tensor,
    slot_stride: tl.constexpr,
    block_size: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_dim: tl.constexpr,
    block_d: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> None:
    """Computes attention for one block of queries, one KV head and one split of the context.

    `scale` includes log2(e), so the softmax uses base 2. With splits, `split_scores` gets each one's log-sum-exp.
    """
    number = tl.num_programs(0) - 1 - tl.program_id(0)  # later queries have the most keys, so they start first
    sequence, first_pair = first_sequence + number % sequences, number // sequences * block_m
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_row = tl.load(cu_seqlens_q + sequence)
    tokens = tl.load(cu_seqlens_q + sequence + 1) - first_row
    if first_pair >= tokens * group:
        return

    pairs, dims = first_pair + tl.arange(0, block_m), tl.arange(0, block_d)[None, :]
    token, head = tl.minimum(pairs // group, tokens - 1), kv_head * group + pairs % group
    row = (first_row + token).to(tl.int64)
    queries = tl.load(qkv + ((row * (group + 2) * kv_heads + head) * head_dim)[:, None] + dims, dims < head_dim, 0)
    if tables is None:
        visible, table = tl.full([block_m], tokens, tl.int32), first_row
    else:
        visible, table = tl.load(lengths + sequence) - (tokens - 1 - token), tables + sequence * table_width
    split_length = tl.cdiv(tl.max(visible), splits * block_n) * block_n
    start, end = split * split_length, tl.minimum((split + 1) * split_length, tl.max(visible))
    # Every query sees the keys before this position, so those need no mask.
    unmasked_end = tl.maximum(start, tl.minimum(end, tl.min(visible) // block_n * block_n))

    running_max, total = tl.full([block_m], -1e30, tl.float32), tl.zeros([block_m], tl.float32)
    acc = tl.zeros([block_m, block_d], tl.float32)
    for is_masked in tl.static_range(2):
        for first in range(unmasked_end if is_masked else start, end if is_masked else unmasked_end, block_n):
            positions = first + tl.arange(0, block_n)
            if is_masked:  # beyond the end, a cache block may hold anything, even NaN
                positions = tl.minimum(positions, end - 1)
            if tables is None:
                slots = table + positions
            else:
                slots = tl.load(table + positions // block_size) * block_size + positions % block_size
            offsets = (slots.to(tl.int64) * slot_stride + kv_head * head_dim)[:, None] + dims
            scores = tl.dot(queries, tl.load(keys + offsets, dims < head_dim, 0).T, input_precision="ieee") * scale
            if is_masked:
                scores = tl.where((first + tl.arange(0, block_n))[None, :] < visible[:, None], scores, -float("inf"))
            new_max = tl.maximum(running_max, tl.max(scores, 1))
            weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
            running_max, total = new_max, total * rescale + tl.sum(weights, 1)
            block_values = tl.load(values + offsets, dims < head_dim, 0)
            acc = tl.dot(weights.to(block_values.dtype), block_values, acc * rescale[:, None], input_precision="ieee")

    total = tl.maximum(total, 1e-30)  # a split may be empty
    entry, inside = (row * group * kv_heads + head) * splits + split, pairs < tokens * group
    tl.store(out + entry[:, None] * head_dim + dims, acc / total[:, None], inside[:, None] & (dims < head_dim))
    if split_scores is not None:
        tl.store(split_scores + entry, running_max + tl.log2(total), inside)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out: tl.tensor,
    parts: tl.tensor,
    split_scores: tl.tensor,
    splits: tl.tensor,
    head_dim: tl.constexpr,
    block_d: tl.constexpr,
    max_splits: tl.constexpr,
) -> None:
    """Merges the splits of one (sequence, head), weighting each by its share of the softmax denominator."""
    entry, split, dims = tl.program_id(0), tl.arange(0, max_splits), tl.arange(0, block_d)
    scores = tl.load(split_scores + entry * splits + split, split < splits, -float("inf"))
    weights = tl.exp2(scores - tl.max(scores))
    offsets = parts + (entry * splits + split[:, None]) * head_dim + dims[None, :]
    acc = tl.sum(tl.load(offsets, (split < splits)[:, None] & (dims < head_dim)[None, :], 0) * weights[:, None], 0)
    tl.store(out + entry * head_dim + dims, acc / tl.sum(weights), dims < head_dim)
