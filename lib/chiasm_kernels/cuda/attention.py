"""One attention kernel, for prefill, decoding and towers.

A program takes a band of the (token, query head) pairs of one KV head, so grouped queries share each read of keys and
values, and keeps a running softmax over them. When decoding would leave most of the GPU idle, each context is split
among several programs, and a second kernel merges their results.
"""

import math
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels.cuda.rows import rotate
from chiasm_kernels.reference import LayerCache, PagedBatch
from chiasm_kernels.transfers import upload

_ENOUGH_PROGRAMS = 512  # about four for each multiprocessor of an H100
_MOST_SPLITS = 32


class _Tiling(NamedTuple):
    band: int  # queries
    stride: int  # keys
    warps: int
    stages: int


# By the bytes in a padded head. Each fits the 99 KiB of shared memory that a 24 GB card has.
_TILINGS = {
    128: _Tiling(128, 64, 4, 3),
    256: _Tiling(128, 64, 8, 2),
    512: _Tiling(32, 32, 4, 2),
    4096: _Tiling(16, 16, 8, 1),
}


class TritonLayerCache(LayerCache):
    def attend(self, qkv: Tensor, cos: Tensor, sin: Tensor, batch: PagedBatch) -> Tensor:
        qkv, (_, block_size, kv_heads, head_dim) = qkv.contiguous(), self._keys.shape
        rotate(qkv, cos, sin, kv_heads, (self._keys, self._values, batch.slots))
        out = qkv.new_empty(len(qkv), qkv.shape[1] - 2 * kv_heads, head_dim)
        pages = _Pages(self._keys, self._values, batch.context_lengths, batch.block_tables, block_size)
        if batch.singles:
            splits = min(_MOST_SPLITS, triton.cdiv(_ENOUGH_PROGRAMS, batch.singles * kv_heads))
            _launch(out, qkv, pages, batch.cu_seqlens_q, range(batch.singles), 1, splits)
        if rest := range(batch.singles, len(batch.context_lengths)):
            _launch(out, qkv, pages, batch.cu_seqlens_q, rest, batch.most_rows or len(qkv), 1)
        return out.flatten(1)


def full_attention(qkv: Tensor, lengths: list[int], cos: Tensor, sin: Tensor) -> Tensor:
    qkv = qkv.contiguous()
    out, heads = qkv.new_empty(len(qkv), *qkv.shape[2:]), qkv.flatten(1, 2)
    if cos.shape[1]:
        rotate(heads, cos, sin, qkv.shape[2], None)
    starts = _row_starts(tuple(lengths), qkv.device)
    _launch(out, heads, _Pages(qkv[:, 1], qkv[:, 2]), starts, range(len(lengths)), max(lengths), 1)
    return out.flatten(1)


@lru_cache(maxsize=4)
def _row_starts(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return upload(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)


class _Pages(NamedTuple):
    """With no tables, a sequence's keys and values are its own rows, and all see all."""

    keys: Tensor  # [..., kv_heads, head_dim]
    values: Tensor
    lengths: Tensor | None = None
    tables: Tensor | None = None
    block_size: int = 1


def _launch(out: Tensor, qkv: Tensor, pages: _Pages, starts: Tensor, sequences: range, rows: int, splits: int) -> None:
    """`rows` is the most that one of these sequences has. Only the first sequences, of one row each, may be split."""
    (_, heads, head_dim), kv_heads = out.shape, pages.keys.shape[-2]
    span, group = max(16, triton.next_power_of_2(head_dim)), heads // kv_heads
    band, stride, warps, stages = next(each for size, each in _TILINGS.items() if span * out.itemsize <= size)
    if rows == 1:
        band, warps = min(band, max(16, triton.next_power_of_2(group))), 4 if span <= 256 else 8
    parts, scores = out, None
    if splits > 1:
        parts = out.new_empty(len(sequences), heads, splits, head_dim, dtype=torch.float32)
        scores = parts.new_empty(parts.shape[:3])
    _attend[(len(sequences) * triton.cdiv(rows * group, band), kv_heads, splits)](
        *(parts, scores, qkv, pages.keys, pages.values, starts, pages.lengths, pages.tables),
        *(0 if pages.tables is None else pages.tables.stride(0), sequences.start, len(sequences)),
        *(math.log2(math.e) / math.sqrt(head_dim), pages.keys.stride(-3), pages.block_size),
        *(kv_heads, group, head_dim, span, band, stride),
        num_warps=warps,
        num_stages=stages,
    )
    if splits > 1:
        _merge[(len(sequences) * heads,)](out, parts, scores, splits, head_dim, span, _MOST_SPLITS)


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
    slot_size: tl.constexpr,
    block_size: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_dim: tl.constexpr,
    span: tl.constexpr,
    band: tl.constexpr,
    stride: tl.constexpr,
) -> None:
    """Scores are powers of 2."""
    number = tl.num_programs(0) - 1 - tl.program_id(0)  # the last bands are the longest, and start first
    sequence, first_pair = first_sequence + number % sequences, number // sequences * band
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_row = tl.load(cu_seqlens_q + sequence)
    tokens = tl.load(cu_seqlens_q + sequence + 1) - first_row
    if first_pair >= tokens * group:
        return

    pairs, dims = first_pair + tl.arange(0, band), tl.arange(0, span)[None, :]
    token, head = tl.minimum(pairs // group, tokens - 1), kv_head * group + pairs % group
    row = (first_row + token).to(tl.int64)
    queries = tl.load(qkv + ((row * (group + 2) * kv_heads + head) * head_dim)[:, None] + dims, dims < head_dim, 0)
    if tables is None:
        visible, table = tl.full([band], tokens, tl.int32), first_row
    else:
        visible, table = tl.load(lengths + sequence) - (tokens - 1 - token), tables + sequence * table_width
    share = tl.cdiv(tl.max(visible), splits * stride) * stride
    start, end = split * share, tl.minimum((split + 1) * share, tl.max(visible))
    edge = tl.maximum(start, tl.minimum(end, tl.min(visible) // stride * stride))  # all see what is before it

    peak, total = tl.full([band], -1e30, tl.float32), tl.zeros([band], tl.float32)
    mix = tl.zeros([band, span], tl.float32)
    for is_masked in tl.static_range(2):
        for first in range(edge if is_masked else start, end if is_masked else edge, stride):
            positions = first + tl.arange(0, stride)
            if is_masked:  # beyond the end, a block may hold anything, even NaN
                positions = tl.minimum(positions, end - 1)
            if tables is None:
                slots = table + positions
            else:
                slots = tl.load(table + positions // block_size) * block_size + positions % block_size
            places = (slots.to(tl.int64) * slot_size + kv_head * head_dim)[:, None] + dims
            scores = tl.dot(queries, tl.load(keys + places, dims < head_dim, 0).T, input_precision="ieee") * scale
            if is_masked:
                scores = tl.where((first + tl.arange(0, stride))[None, :] < visible[:, None], scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fading = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * fading + tl.sum(weights, 1)
            mixed = tl.load(values + places, dims < head_dim, 0)
            mix = tl.dot(weights.to(mixed.dtype), mixed, mix * fading[:, None], input_precision="ieee")

    total = tl.maximum(total, 1e-30)  # a split may be empty
    entry, inside = (row * group * kv_heads + head) * splits + split, pairs < tokens * group
    tl.store(out + entry[:, None] * head_dim + dims, mix / total[:, None], inside[:, None] & (dims < head_dim))
    if split_scores is not None:
        tl.store(split_scores + entry, peak + tl.log2(total), inside)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out: tl.tensor,
    parts: tl.tensor,
    split_scores: tl.tensor,
    splits: tl.tensor,
    head_dim: tl.constexpr,
    span: tl.constexpr,
    most: tl.constexpr,
) -> None:
    entry, split, dims = tl.program_id(0), tl.arange(0, most), tl.arange(0, span)
    scores = tl.load(split_scores + entry * splits + split, split < splits, -float("inf"))
    weights = tl.exp2(scores - tl.max(scores))
    places = parts + (entry * splits + split[:, None]) * head_dim + dims[None, :]
    mix = tl.sum(tl.load(places, (split < splits)[:, None] & (dims < head_dim)[None, :], 0) * weights[:, None], 0)
    tl.store(out + entry * head_dim + dims, mix / tl.sum(weights), dims < head_dim)
