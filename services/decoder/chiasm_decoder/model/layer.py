"""One layer: attention over the paged cache, then a gated MLP or experts."""

from collections.abc import Sequence

from torch import Tensor

from chiasm_decoder.model.attention import GroupedAttention
from chiasm_decoder.model.config import ModelConfig
from chiasm_decoder.model.deepseek import Experts, LatentAttention
from chiasm_kernels.modules import Mlp, load_gated_mlp, load_rms_norm, load_row_parallel_linear
from chiasm_kernels.reference import DenseLayer, Kernels, LayerCache, Linear, Norm, PagedBatch
from chiasm_kernels.shard import Shard
from chiasm_kernels.weights import Weights


class Layer:
    def __init__(self, kernels: Kernels, weights: Weights, config: ModelConfig, index: int, shard: Shard) -> None:
        self._shard = shard
        variant, hidden = config.variant, config.hidden_size

        def norm(name: str) -> Norm:
            return load_rms_norm(kernels, weights / name, hidden, config.norm_eps)

        attention = LatentAttention if variant.is_deepseek else GroupedAttention
        self._attend = attention(kernels, weights, config, norm(variant.attention_norm), shard)
        self._attention_out = load_row_parallel_linear(
            kernels, weights / variant.attention_out, hidden, self._attend.width, shard
        )
        mlp_norm = norm(variant.mlp_norm)
        self._mlp: Mlp | Experts
        if variant.is_deepseek and index >= config.published.first_k_dense_replace:
            self._mlp = Experts(kernels, weights / "mlp", config, mlp_norm, shard)
        else:
            self._mlp = load_gated_mlp(
                kernels, weights, hidden, config.mlp_size, variant.gate_up, variant.down, norm=mlp_norm, shard=shard
            )
        self._branch_norms: Sequence[Norm | None] = [norm(name) for name in variant.branch_norms] or [None] * 2
        self.dense: DenseLayer | None = None
        has_more_steps = variant.head_norms or variant.branch_norms or shard.size > 1
        if isinstance(self._attend, GroupedAttention) and isinstance(self._mlp, Mlp) and not has_more_steps:
            self.dense = DenseLayer(self._attend.qkv, self._attention_out, self._mlp.up, self._mlp.down)

    def update(self, hidden: Tensor, cache: LayerCache, cos: Tensor, sin: Tensor, batch: PagedBatch) -> None:
        """In place, on [rows, hidden_size]."""
        attended = self._attend(hidden, cache, cos, sin, batch)
        self._add(hidden, self._attention_out, attended, self._branch_norms[0])
        self._add(hidden, self._mlp, hidden, self._branch_norms[1])

    def _add(self, residual: Tensor, operation: Linear | Mlp | Experts, x: Tensor, norm: Norm | None) -> None:
        if norm is None and self._shard.size == 1:
            operation.add_to(residual, x)
        else:
            branch = self._shard.sum(operation(x))
            residual += norm(branch) if norm else branch
