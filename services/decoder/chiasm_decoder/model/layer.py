"""One layer: attention over the paged cache, then a gated MLP or experts."""

from collections.abc import Sequence

from torch import Tensor

from chiasm_decoder.model.attention import GroupedAttention
from chiasm_decoder.model.config import ModelConfig
from chiasm_decoder.model.deepseek import Experts, LatentAttention
from chiasm_kernels.modules import Mlp, RmsNorm, load_gated_mlp, load_linear
from chiasm_kernels.plain import Kernels, LayerCache, Linear, PagedBatch
from chiasm_kernels.weights import Weights


class Layer:
    def __init__(self, kernels: Kernels, weights: Weights, config: ModelConfig, index: int) -> None:
        variant, hidden = config.variant, config.hidden_size

        def norm(name: str) -> RmsNorm:
            return RmsNorm(kernels, weights / name, hidden, config.norm_eps)

        self._attention_norm = norm(variant.attention_norm)
        self._attend = (LatentAttention if variant.is_deepseek else GroupedAttention)(kernels, weights, config)
        self._attention_out = load_linear(kernels, weights, [variant.attention_out], [hidden], self._attend.width)
        self._mlp_norm = norm(variant.mlp_norm)
        self._mlp: Mlp | Experts
        if variant.is_deepseek and index >= config.published.first_k_dense_replace:
            self._mlp = Experts(kernels, weights / "mlp", config)
        else:
            self._mlp = load_gated_mlp(kernels, weights, hidden, config.mlp_size, variant.gate_up, variant.down)
        self._branch_norms: Sequence[RmsNorm | None] = [norm(name) for name in variant.branch_norms] or [None] * 2

    def update(self, hidden: Tensor, cache: LayerCache, cos: Tensor, sin: Tensor, batch: PagedBatch) -> None:
        """In place, on [rows, hidden_size]."""
        attended = self._attend(self._attention_norm(hidden), cache, cos, sin, batch)
        _add(hidden, self._attention_out, attended, self._branch_norms[0])
        _add(hidden, self._mlp, self._mlp_norm(hidden), self._branch_norms[1])


def _add(residual: Tensor, operation: Linear | Mlp | Experts, x: Tensor, norm: RmsNorm | None) -> None:
    if norm is None:
        operation.add_to(residual, x)
    else:
        residual += norm(operation(x))
