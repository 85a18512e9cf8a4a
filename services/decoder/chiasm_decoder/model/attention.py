"""Grouped-query attention, which every family but DeepSeek uses."""

import torch
from torch import Tensor

from chiasm_decoder.model.config import ModelConfig
from chiasm_kernels.modules import load_rms_norm
from chiasm_kernels.reference import Kernels, LayerCache, Norm, PagedBatch
from chiasm_kernels.shard import Shard
from chiasm_kernels.weights import Weights, load_stacked


class GroupedQueryAttention:
    """This rank's heads of one layer's attention, from the input norm up to, not including, the output projection."""

    def __init__(self, kernels: Kernels, weights: Weights, config: ModelConfig, norm: Norm, shard: Shard) -> None:
        variant = config.variant
        counts = [config.heads, config.kv_heads, config.kv_heads]  # of queries, keys and values
        self.output_width = config.heads * config.head_dim  # of all ranks together
        self._head_counts = [len(shard.local_range(count)) for count in counts]
        self._head_dim = config.head_dim

        stored_counts = counts if len(variant.qkv) > 1 else [sum(counts)]  # a checkpoint may store them fused
        widths = [count * config.head_dim for count in stored_counts]
        local_heads = [heads[shard.local_rows(len(heads))] for heads in _qkv_order(config).split(counts)]
        rows = torch.cat(local_heads).flatten()
        weight, bias = load_stacked([weights / name for name in variant.qkv], widths, config.hidden_size, rows)
        self.qkv = kernels.linear(weight, bias, norm=norm)
        self._head_norms = [
            load_rms_norm(kernels, weights / name, config.head_dim, config.norm_eps) for name in variant.head_norms
        ]

    def __call__(self, x: Tensor, cache: LayerCache, cos: Tensor, sin: Tensor, batch: PagedBatch) -> Tensor:
        """Maps [rows, hidden_size] to [rows, local heads * head_dim], and writes keys and values to `cache`."""
        qkv = self.qkv(x).view(x.shape[0], -1, self._head_dim)
        if self._head_norms:
            for norm, heads in zip(self._head_norms, qkv.split(self._head_counts, dim=1), strict=False):
                norm.apply_in_place(heads)
        return cache.attend(qkv, cos, sin, batch)


def _qkv_order(config: ModelConfig) -> Tensor:
    """Returns the checkpoint's QKV row indices in the kernels' order, as [heads + 2 * kv_heads, head_dim].

    That order is all query heads, all key heads and all value heads, with RoPE pairing dimension i with i + pairs.
    """
    rows = torch.arange((config.heads + 2 * config.kv_heads) * config.head_dim).view(-1, config.head_dim)
    if config.variant.qkv_grouped:
        groups = rows.view(config.kv_heads, -1, config.head_dim)
        rows = torch.cat([groups[:, :-2].flatten(0, 1), groups[:, -2], groups[:, -1]])
    if config.variant.rope_interleaved:
        # Permuting queries and keys in the same way leaves their dot products unchanged.
        rotated = rows[: -config.kv_heads, : 2 * len(config.rope_frequencies)]
        rotated.copy_(torch.cat([rotated[:, 0::2], rotated[:, 1::2]], dim=1))
    return rows
