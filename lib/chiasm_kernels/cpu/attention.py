"""Attention that reads the paged cache in place.

A page is one head's part of a block, packed in words as `tile` wants its right side: keys as [head_dim, block_size]
and values as [block_size, head_dim]. Each last axis is padded to whole vectors; what is computed from the padding
is never read.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chiasm_kernels.cpu.elementwise import softmax_weights
from chiasm_kernels.cpu.jit import (
    HAS_BFLOAT16_PRODUCTS,
    LANES,
    Floats,
    Indices,
    Stored,
    helper,
    round_up,
    threaded_kernel,
)
from chiasm_kernels.cpu.memory import scratch, untouched
from chiasm_kernels.cpu.microkernel import PANEL_COLUMNS, TILE_ROWS, multiply_keys, multiply_values
from chiasm_kernels.cpu.openmp import claim, on_every_thread
from chiasm_kernels.cpu.vector import load, load_within, prefetch, store, store_within
from chiasm_kernels.reference import CacheShape, LayerCache, PagedBatch

_BAND_ROWS = 4 * TILE_ROWS  # query rows that share one pass over the keys and values
_TOWER_BLOCK = 32


def page_layout(shape: CacheShape, dtype: torch.dtype) -> tuple[np.dtype[np.generic], list[tuple[int, int]]]:
    """The items' type, and the shapes of a page of keys and one of values. Only even sizes pair up as bfloat16."""
    depths = 2 if dtype == torch.bfloat16 and shape.block_size % 2 == shape.head_dim % 2 == 0 else 1
    keys = (shape.head_dim // depths, round_up(shape.block_size, LANES) * depths)
    values = (shape.block_size // depths, round_up(shape.head_dim, PANEL_COLUMNS) * depths)
    return np.dtype(np.uint16 if depths == 2 else np.float32), [keys, values]


class TiledLayerCache(LayerCache):
    def __init__(self, keys: Stored, values: Stored) -> None:
        self._pages = keys, values  # [kv_heads, blocks, *page]
        self._narrowed = keys.dtype if HAS_BFLOAT16_PRODUCTS else np.dtype(np.float32)
        self._width = values.shape[3] * values.itemsize // 4
        self._block_size = values.shape[2] * 4 // values.itemsize

    @classmethod
    def empty(cls, blocks: int, shape: CacheShape, dtype: torch.dtype) -> "TiledLayerCache":
        items, pages = page_layout(shape, dtype)
        return cls(*(untouched((shape.kv_heads, blocks, *page), items) for page in pages))

    def attend(self, qkv: Tensor, cos: Tensor, sin: Tensor, batch: PagedBatch, causal: bool = True) -> Tensor:
        out = torch.empty(len(qkv), (qkv.shape[1] - 2 * len(self._pages[0])) * qkv.shape[2])
        self.attend_into(out.numpy(), qkv.numpy(), self.describe_step(cos, sin, batch, causal))
        return out

    def describe_step(self, cos: Tensor, sin: Tensor, batch: PagedBatch, causal: bool = True) -> tuple[Any, ...]:
        """The kernel's arguments that all layers share."""
        tensors = cos, sin, batch.slots, batch.cu_seqlens_q, batch.context_lengths, batch.block_tables
        room = 2 ** (batch.block_tables.shape[1] * self._block_size - 1).bit_length() + 3 * PANEL_COLUMNS
        return (
            self._block_size,
            *(each.numpy() for each in tensors),
            causal,
            scratch("scores", np.float32, _BAND_ROWS, room),
            scratch("weights", self._narrowed, _BAND_ROWS, room),
            scratch("entry", self._pages[0].dtype, self._width),
            scratch("queries", self._narrowed, _BAND_ROWS, self._width),
            scratch("mixes", np.float32, _BAND_ROWS, self._width + LANES),
            scratch("turn", np.int64),
        )

    def attend_into(self, out: Floats, qkv: Floats, step: tuple[Any, ...]) -> None:
        _attend(out, qkv, *self._pages, *step)


def full_attention(qkv: Tensor, lengths: list[int], cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
    """Treats each run of rows as a sequence in a cache of its own, with no mask."""
    rows, _, heads, head_dim = qkv.shape
    counts = torch.tensor([0, *lengths], dtype=torch.int32)
    blocks = -(-max(lengths) // _TOWER_BLOCK)
    tables = torch.arange(len(lengths) * blocks, dtype=torch.int32).view(len(lengths), blocks)
    slots = torch.arange(tables.numel() * _TOWER_BLOCK, dtype=torch.int32).view(len(lengths), -1)
    batch = PagedBatch(counts.cumsum(0, dtype=torch.int32), counts[1:], tables, slots[slots[0] < counts[1:, None]])
    items, pages = page_layout(CacheShape(_TOWER_BLOCK, heads, head_dim), dtype)
    words = (torch.empty(heads, tables.numel(), depth, width * items.itemsize // 4) for depth, width in pages)
    cache = TiledLayerCache(*(each.numpy().view(items) for each in words))
    return cache.attend(qkv.view(rows, 3 * heads, head_dim), cos, sin, batch, causal=False)


@threaded_kernel
def _attend(
    out: Floats,
    qkv: Floats,
    keys: Stored,
    values: Stored,
    block_size: int,
    cos: Floats,
    sin: Floats,
    slots: Indices,
    cu_seqlens_q: Indices,
    lengths: Indices,
    tables: Indices,
    causal: bool,
    scores: Floats,
    weights: Stored,
    entries: Stored,
    queries: Stored,
    mixes: Floats,
    turn: NDArray[np.int64],
) -> None:
    on_every_thread(_store_share, (qkv, cos, sin, keys, values, block_size, slots, entries))
    turn[0] = 0
    pages, sequences = (keys, values, block_size), (cu_seqlens_q, lengths, tables, causal)
    on_every_thread(_attend_share, (out, qkv, *pages, *sequences, scores, weights, queries, mixes, turn))


@helper
def _store_share(
    thread: int,
    threads: int,
    qkv: Floats,
    cos: Floats,
    sin: Floats,
    keys: Stored,
    values: Stored,
    block_size: int,
    slots: Indices,
    entries: Stored,
) -> None:
    """Rotates queries and keys in place, and stores keys and values."""
    kv_heads, head_dim, pairs, entry = len(keys), qkv.shape[2], cos.shape[1], entries[thread]
    first_value, depths = qkv.shape[1] - kv_heads, 4 // keys.itemsize
    for row in range(len(qkv) * thread // threads, len(qkv) * (thread + 1) // threads):
        for head in range(first_value):
            firsts, seconds = qkv[row, head][:pairs], qkv[row, head][pairs : 2 * pairs]
            for i in range(0, pairs, LANES):
                first, second = load_within(firsts, (i,)), load_within(seconds, (i,))
                along, across = load_within(cos, (row, i)), load_within(sin, (row, i))
                store_within(firsts, (i,), first * along - second * across)
                store_within(seconds, (i,), second * along + first * across)

        block, offset = divmod(slots[row], block_size)
        word, part = divmod(offset, depths)
        # A word that is half filled is read whole, and even a weight of 0 would not hide a stale NaN.
        is_alone = part + 1 < depths and (row + 1 == len(qkv) or slots[row + 1] != slots[row] + 1)
        for head in range(kv_heads):
            for i in range(0, head_dim, LANES):
                prefetch(qkv, (row + 1, first_value - kv_heads + head, i))
                prefetch(qkv, (row + 1, first_value + head, i))
            _narrow(entry, qkv[row, first_value - kv_heads + head])
            key_words, entry_words = keys[head, block].view(np.uint32), entry.view(np.uint32)
            for i in range(len(key_words)):
                key_words[i, offset] = entry_words[i]
            _narrow(entry, qkv[row, first_value + head])
            line = values[head, block, word]
            for i in range(head_dim):
                line[np.uint64(i * depths + part)] = entry[i]
            for i in range(head_dim * is_alone):
                line[i * depths + 1] = 0


@helper
def _narrow(out: Stored, head: Floats) -> None:
    for i in range(0, len(head), LANES):
        store(out, (i,), load_within(head, (i,)))


@helper
def _attend_share(
    thread: int,
    threads: int,
    out: Floats,
    qkv: Floats,
    keys: Stored,
    values: Stored,
    block_size: int,
    cu_seqlens_q: Indices,
    lengths: Indices,
    tables: Indices,
    causal: bool,
    all_scores: Floats,
    all_weights: Stored,
    all_queries: Stored,
    all_mixes: Floats,
    turn: NDArray[np.int64],
) -> None:
    """Threads take bands as they come free. A band is a run of the (token, query head) pairs of one KV head.

    The last entry of a row of `mixes` is the sum of its weights.
    """
    kv_heads, head_dim = len(keys), qkv.shape[2]
    group = qkv.shape[1] // kv_heads - 2
    scores, weights, queries, mixes = all_scores[thread], all_weights[thread], all_queries[thread], all_mixes[thread]
    number, own = -1, claim(turn)
    for task in range(len(lengths) * kv_heads):
        sequence, kv_head = divmod(task, kv_heads)
        first_row, table = cu_seqlens_q[sequence], tables[sequence]
        tokens = cu_seqlens_q[sequence + 1] - first_row
        for band in range(0, tokens * group, _BAND_ROWS):
            number += 1
            if number != own:
                continue
            count = min(_BAND_ROWS, tokens * group - band)
            for i in range(count):
                token, member = divmod(band + i, group)
                _narrow(queries[i], qkv[first_row + token, kv_head * group + member])

            last_token = (band + count - 1) // group
            length = lengths[sequence] - causal * (tokens - 1 - last_token)
            multiply_keys(scores[:count, :length], queries, keys[kv_head], table, block_size)
            for i in range(count):
                visible = length - causal * (last_token - (band + i) // group)
                mixes[i, -1] = softmax_weights(weights[i], scores[i], visible, 1 / math.sqrt(head_dim))
                for j in range(visible, length + 1, LANES):
                    store(weights, (i, j), 0)
                token, member = divmod(band + i, group)
                for j in range(0, head_dim, LANES):  # where this row goes, and the query likely to take its place
                    prefetch(out, (first_row + token, (kv_head * group + member) * head_dim + j))
                    prefetch(qkv, (first_row + token + threads * _BAND_ROWS // group, kv_head * group + member, j))
            multiply_values(mixes[:count, :head_dim], weights, values[kv_head], table, length)

            for i in range(count):
                token, member = divmod(band + i, group)
                mixed = out[first_row + token][(kv_head * group + member) * head_dim :][:head_dim]
                for j in range(0, head_dim, LANES):
                    store_within(mixed, (j,), load(mixes, (i, j)) / mixes[i, -1])
            own = claim(turn)
