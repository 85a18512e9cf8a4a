"""Grouped-query attention, as every family but DeepSeek has it."""

import torch
from torch import Tensor

from chiasm_decoder.model.config import ModelConfig
from chiasm_kernels.modules import load_rms_norm
from chiasm_kernels.reference import Kernels, LayerCache, Norm, PagedBatch
from chiasm_kernels.shard import Shard
from chiasm_kernels.weights import Weights, stack


class GroupedAttention:
    def __init__(self, kernels: Kernels, weights: Weights, config: ModelConfig, norm: Norm, shard: Shard) -> None:
        variant, counts = config.variant, [config.heads, config.kv_heads, config.kv_heads]
        self.width = config.heads * config.head_dim  # of all ranks together
        self._head_counts = [len(shard.part(count)) for count in counts]
        self._head_dim = config.head_dim
        widths = [count * config.head_dim for count in (counts if len(variant.qkv) > 1 else [sum(counts)])]
        rows = torch.cat([heads[shard.rows(len(heads))] for heads in _qkv_order(config).split(counts)]).flatten()
        qkv = stack([weights / name for name in variant.qkv], widths, config.hidden_size, rows)
        self.qkv = kernels.linear(*qkv, norm=norm)
        self._head_norms = [
            load_rms_norm(kernels, weights / name, config.head_dim, config.norm_eps) for name in variant.head_norms
        ]

    def __call__(self, x: Tensor, cache: LayerCache, cos: Tensor, sin: Tensor, batch: PagedBatch) -> Tensor:
        qkv = self.qkv(x).view(x.shape[0], -1, self._head_dim)
        if self._head_norms:
            for norm, heads in zip(self._head_norms, qkv.split(self._head_counts, dim=1), strict=False):
                norm.update(heads)
        return cache.attend(qkv, cos, sin, batch)


def _qkv_order(config: ModelConfig) -> Tensor:
    """The checkpoint's rows in the order that the kernels take: all query heads, all key heads, all value heads."""
    rows = torch.arange((config.heads + 2 * config.kv_heads) * config.head_dim).view(-1, config.head_dim)
    if config.variant.qkv_grouped:
        groups = rows.view(config.kv_heads, -1, config.head_dim)
        rows = torch.cat([groups[:, :-2].flatten(0, 1), groups[:, -2], groups[:, -1]])
    if config.variant.rope_interleaved:
        # Reordering queries and keys alike leaves their products as they were.
        rotated = rows[: -config.kv_heads, : 2 * len(config.rope_frequencies)]
        rotated.copy_(torch.cat([rotated[:, 0::2], rotated[:, 1::2]], dim=1))
    return rows
