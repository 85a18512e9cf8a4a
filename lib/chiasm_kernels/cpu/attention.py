"""Attention that reads the paged cache in place.

Keys are kept as [kv_heads, blocks, head_dim, block_size] and values as [kv_heads, blocks, block_size,
head_dim], so both products run along contiguous rows. Each last axis is padded to whole vectors; what is
computed from the padding is never read.
"""

import numpy as np
import torch
from torch import Tensor

from chiasm_kernels.cpu.elementwise import exponentiate
from chiasm_kernels.cpu.jit import Floats, Indices, Stored, as_stored, helper, kernel, round_up, threaded_kernel
from chiasm_kernels.cpu.team import on_every_thread
from chiasm_kernels.cpu.tile import PAGE_COLUMNS, TILE_ROWS, multiply_keys, multiply_values
from chiasm_kernels.plain import CacheShape, LayerCache, PagedBatch

_BAND_ROWS = 4 * TILE_ROWS  # query rows that share one pass over the keys and values


def page_shapes(shape: CacheShape) -> tuple[tuple[int, int], tuple[int, int]]:
    """The shapes of one head's keys and values in one block."""
    keys = (shape.head_dim, round_up(shape.block_size, PAGE_COLUMNS))
    return keys, (shape.block_size, round_up(shape.head_dim, PAGE_COLUMNS))


class TiledLayerCache(LayerCache):
    def __init__(self, blocks: int, shape: CacheShape, dtype: torch.dtype) -> None:
        # Left untouched, so that the system commits memory only as blocks come into use.
        self._key_pages, self._value_pages = (
            as_stored(torch.empty(shape.kv_heads, blocks, *page, dtype=dtype)) for page in page_shapes(shape)
        )

    def attend(self, qkv: Tensor, cos: Tensor, sin: Tensor, batch: PagedBatch, causal: bool = True) -> Tensor:
        rows, keys, values = qkv.numpy(), self._key_pages, self._value_pages
        _rotate_and_store(rows, cos.numpy(), sin.numpy(), batch.slots.numpy(), keys, values)

        head_dim = rows.shape[2]
        out = np.empty((len(rows), (rows.shape[1] - 2 * len(keys)) * head_dim), np.float32)
        tables, threads = batch.block_tables.numpy(), torch.get_num_threads()
        scores = np.empty((threads, _BAND_ROWS, tables.shape[1] * values.shape[2] + PAGE_COLUMNS), np.float32)
        heads = np.empty((threads, _BAND_ROWS, values.shape[3] + 1), np.float32)
        starts, lengths = batch.row_starts.numpy(), batch.context_lengths.numpy()
        _attend(out, rows, keys, values, starts, lengths, tables, causal, scores, heads)
        return torch.from_numpy(out)


def full_attention(qkv: Tensor, lengths: list[int], cos: Tensor, sin: Tensor) -> Tensor:
    """Treats each run of rows as a sequence in a cache of its own, with no mask."""
    rows, _, heads, head_dim = qkv.shape
    counts = torch.tensor([0, *lengths], dtype=torch.int32)
    blocks = -(-max(lengths) // PAGE_COLUMNS)
    tables = torch.arange(len(lengths) * blocks, dtype=torch.int32).view(len(lengths), blocks)
    slots = torch.arange(tables.numel() * PAGE_COLUMNS, dtype=torch.int32).view(len(lengths), -1)
    batch = PagedBatch(counts.cumsum(0, dtype=torch.int32), counts[1:], tables, slots[slots[0] < counts[1:, None]])
    cache = TiledLayerCache(tables.numel(), CacheShape(PAGE_COLUMNS, heads, head_dim), torch.float32)
    return cache.attend(qkv.view(rows, 3 * heads, head_dim), cos, sin, batch, causal=False)


@helper
def _narrow(value: np.float32, pages: Stored) -> np.float32 | np.uint16:
    """The value in the pages' dtype; bfloat16 rounds to nearest, ties to even."""
    if pages.itemsize == 4:
        return value
    bits = np.float32(value).view(np.uint32)
    return np.uint16((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


@kernel
def _rotate_and_store(qkv: Floats, cos: Floats, sin: Floats, slots: Indices, keys: Stored, values: Stored) -> None:
    kv_heads, block_size, pairs = len(keys), values.shape[2], cos.shape[1]
    first_value = qkv.shape[1] - kv_heads
    for row in range(len(qkv)):
        for head in range(first_value):
            for i in range(pairs):
                first, second = qkv[row, head, i], qkv[row, head, i + pairs]
                qkv[row, head, i] = first * cos[row, i] - second * sin[row, i]
                qkv[row, head, i + pairs] = second * cos[row, i] + first * sin[row, i]
        block, offset = divmod(slots[row], block_size)
        for head in range(kv_heads):
            for i in range(qkv.shape[2]):
                keys[head, block, i, offset] = _narrow(qkv[row, first_value - kv_heads + head, i], keys)
                values[head, block, offset, i] = _narrow(qkv[row, first_value + head, i], values)


@threaded_kernel
def _attend(*arguments: object) -> None:
    on_every_thread(_attend_share, arguments)


@helper
def _attend_share(
    thread: int,
    threads: int,
    out: Floats,
    qkv: Floats,
    keys: Stored,
    values: Stored,
    row_starts: Indices,
    lengths: Indices,
    tables: Indices,
    causal: bool,
    score_scratch: Floats,
    head_scratch: Floats,
) -> None:
    """Threads take bands in turn. A band is a run of the (token, query head) pairs of one KV head.

    A row of `heads` holds a query, then its mix of values; its last entry is the sum of its weights.
    """
    kv_heads, head_dim, block_size = len(keys), qkv.shape[2], values.shape[2]
    group = qkv.shape[1] // kv_heads - 2
    scale = np.float32(1 / np.sqrt(head_dim))
    scores, heads = score_scratch[thread], head_scratch[thread]
    turn = 0
    for task in range(len(lengths) * kv_heads):
        sequence, kv_head = divmod(task, kv_heads)
        first_row, table = row_starts[sequence], tables[sequence]
        tokens = row_starts[sequence + 1] - first_row
        for band in range(0, tokens * group, _BAND_ROWS):
            turn += 1
            if turn % threads != thread:
                continue
            count = min(_BAND_ROWS, tokens * group - band)
            for i in range(count):
                token, member = divmod(band + i, group)
                for j in range(head_dim):
                    heads[i, j] = qkv[first_row + token, kv_head * group + member, j]

            last_token = (band + count - 1) // group
            length = lengths[sequence] - causal * (tokens - 1 - last_token)
            multiply_keys(scores[:count, :length], heads[:, :head_dim], keys[kv_head], table, block_size)
            for i in range(count):
                visible = length - causal * (last_token - (band + i) // group)
                heads[i, -1] = exponentiate(scores[i, :visible], scale)
                for j in range(visible, length):
                    scores[i, j] = 0
            multiply_values(heads[:count, :head_dim], scores[:, :length], values[kv_head], table)

            for i in range(count):
                token, member = divmod(band + i, group)
                mixed = out[first_row + token, (kv_head * group + member) * head_dim :]
                total = heads[i, -1]
                for j in range(head_dim):
                    mixed[j] = heads[i, j] / total
