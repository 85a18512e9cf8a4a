"""One transformer layer: attention over the paged KV cache, then a gated MLP or a mixture of experts."""

from collections.abc import Sequence

from torch import Tensor

from chiasm_decoder.model.attention import GroupedQueryAttention
from chiasm_decoder.model.config import ModelConfig
from chiasm_decoder.model.mla import MultiHeadLatentAttention
from chiasm_decoder.model.moe import MixtureOfExperts
from chiasm_kernels.modules import Mlp, load_gated_mlp, load_rms_norm, load_row_parallel_linear
from chiasm_kernels.reference import DenseLayer, Kernels, LayerCache, Linear, Norm, PagedBatch
from chiasm_kernels.shard import Shard
from chiasm_kernels.weights import Weights


class DecoderLayer:
    """This rank's part of one layer.

    If the layer needs nothing beyond four linear layers and attention, `dense` exposes those for the faster
    `Kernels.run_layers`.
    """

    def __init__(self, kernels: Kernels, weights: Weights, config: ModelConfig, index: int, shard: Shard) -> None:
        self._shard = shard
        variant, hidden = config.variant, config.hidden_size

        def norm(name: str) -> Norm:
            return load_rms_norm(kernels, weights / name, hidden, config.norm_eps)

        attention = MultiHeadLatentAttention if variant.has_mla_and_moe else GroupedQueryAttention
        self._attention = attention(kernels, weights, config, norm(variant.attention_norm), shard)
        self._attention_out = load_row_parallel_linear(
            kernels, weights / variant.attention_out, hidden, self._attention.output_width, shard
        )
        mlp_norm = norm(variant.mlp_norm)
        self._mlp: Mlp | MixtureOfExperts
        if variant.has_mla_and_moe and index >= config.hf_config.first_k_dense_replace:
            self._mlp = MixtureOfExperts(kernels, weights / "mlp", config, mlp_norm, shard)
        else:
            self._mlp = load_gated_mlp(
                kernels, weights, hidden, config.mlp_size, variant.gate_up, variant.down, norm=mlp_norm, shard=shard
            )
        self._branch_norms: Sequence[Norm | None] = [norm(name) for name in variant.branch_norms] or [None, None]
        self.dense: DenseLayer | None = None
        has_extra_operations = variant.head_norms or variant.branch_norms or shard.size > 1
        if (
            isinstance(self._attention, GroupedQueryAttention)
            and isinstance(self._mlp, Mlp)
            and not has_extra_operations
        ):
            self.dense = DenseLayer(self._attention.qkv, self._attention_out, self._mlp.up, self._mlp.down)

    def forward_in_place(self, hidden: Tensor, cache: LayerCache, cos: Tensor, sin: Tensor, batch: PagedBatch) -> None:
        """Runs the layer on `hidden`, [rows, hidden_size], in place."""
        attended = self._attention(hidden, cache, cos, sin, batch)
        self._add_branch(hidden, self._attention_out, attended, self._branch_norms[0])
        self._add_branch(hidden, self._mlp, hidden, self._branch_norms[1])

    def _add_branch(
        self, residual: Tensor, operation: Linear | Mlp | MixtureOfExperts, x: Tensor, norm: Norm | None
    ) -> None:
        """Adds `operation(x)` to `residual`, after all-reducing it and applying `norm`, if there is one."""
        if norm is None and self._shard.size == 1:
            operation.add_to(residual, x)
        else:
            branch = self._shard.all_reduce(operation(x))
            residual += norm(branch) if norm else branch
