"""One layer: attention over the paged cache, then a gated MLP."""

from collections.abc import Sequence

import torch
from torch import Tensor

from chiasm_decoder.model.config import ModelConfig
from chiasm_kernels.plain import Kernels, LayerCache, Linear, PagedBatch
from chiasm_kernels.weights import Weights, stack


class RmsNorm:
    def __init__(self, kernels: Kernels, weights: Weights, width: int, eps: float) -> None:
        self._kernels = kernels
        self._weight = kernels.activations(weights.get("weight", width))
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._eps)


class Layer:
    def __init__(self, kernels: Kernels, weights: Weights, config: ModelConfig) -> None:
        variant, hidden, mlp = config.variant, config.hidden_size, config.mlp_size
        self._kernels = kernels
        self._head_counts = [config.heads, config.kv_heads, config.kv_heads]
        self._head_dim = config.head_dim
        qkv_widths = [count * config.head_dim for count in self._head_counts]

        def norm(name: str, width: int = hidden) -> RmsNorm:
            return RmsNorm(kernels, weights / name, width, config.norm_eps)

        def projection(names: Sequence[str], widths: list[int], inputs: int) -> tuple[Tensor, Tensor | None]:
            return stack([weights / name for name in names], widths if len(names) > 1 else [sum(widths)], inputs)

        qkv, qkv_bias = projection(variant.qkv, qkv_widths, hidden)
        order = _qkv_order(config)
        self._attention_norm = norm(variant.attention_norm)
        self._qkv = kernels.linear(qkv[order], None if qkv_bias is None else qkv_bias[order])
        self._head_norms = [norm(name, config.head_dim) for name in variant.head_norms]
        self._attention_out = kernels.linear(*projection([variant.attention_out], [hidden], qkv_widths[0]))
        self._mlp_norm = norm(variant.mlp_norm)
        self._gate_up = kernels.linear(*projection(variant.gate_up, [mlp, mlp], hidden))
        self._down = kernels.linear(*projection([variant.down], [hidden], mlp))
        self._branch_norms: Sequence[RmsNorm | None] = [norm(name) for name in variant.branch_norms] or [None] * 2

    def update(self, hidden: Tensor, cache: LayerCache, cos: Tensor, sin: Tensor, batch: PagedBatch) -> None:
        """In place, on [rows, hidden_size]."""
        qkv = self._qkv(self._attention_norm(hidden)).view(hidden.shape[0], -1, self._head_dim)
        if self._head_norms:
            for norm, heads in zip(self._head_norms, qkv.split(self._head_counts, dim=1), strict=False):
                heads.copy_(norm(heads.flatten(0, 1).contiguous()).view_as(heads))
        _add(hidden, self._attention_out, cache.attend(qkv, cos, sin, batch), self._branch_norms[0])
        _add(hidden, self._down, self._kernels.swiglu(self._gate_up(self._mlp_norm(hidden))), self._branch_norms[1])


def _add(residual: Tensor, linear: Linear, x: Tensor, norm: RmsNorm | None) -> None:
    if norm is None:
        linear.add_to(residual, x)
    else:
        residual += norm(linear(x))


def _qkv_order(config: ModelConfig) -> Tensor:
    """The checkpoint's rows in the order that the kernels take: all queries, all keys, all values."""
    rows = torch.arange((config.heads + 2 * config.kv_heads) * config.head_dim).view(-1, config.head_dim)
    if config.variant.qkv_grouped:
        groups = rows.view(config.kv_heads, -1, config.head_dim)
        rows = torch.cat([groups[:, :-2].flatten(0, 1), groups[:, -2], groups[:, -1]])
    if config.variant.rotates_neighbours:
        # Reordering queries and keys alike leaves their products as they were.
        rotated = rows[: -config.kv_heads, : 2 * len(config.rope_frequencies)]
        rotated.copy_(torch.cat([rotated[:, 0::2], rotated[:, 1::2]], dim=1))
    return rows.flatten()
