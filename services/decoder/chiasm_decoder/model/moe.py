"""DeepSeek-V3's mixture of experts (MoE): grouped top-k routing on sigmoid scores, and a shared expert."""

import math

import torch
from torch import Tensor

from chiasm_decoder.model.config import ModelConfig
from chiasm_kernels.modules import load_gated_mlp
from chiasm_kernels.reference import Kernels, Norm
from chiasm_kernels.shard import Shard
from chiasm_kernels.weights import Weights


class MixtureOfExperts:
    """One layer's experts, with the interface of an `Mlp`. Each rank holds a slice of every expert."""

    def __init__(self, kernels: Kernels, weights: Weights, config: ModelConfig, norm: Norm, shard: Shard) -> None:
        self._norm = norm
        self._sizes = sizes = config.hf_config
        hidden, inner, count = config.hidden_size, sizes.moe_intermediate_size, sizes.n_routed_experts
        self._router = weights.get("gate.weight", count, hidden).to(kernels.device, torch.float32, copy=True)
        self._bias = weights.get("gate.e_score_correction_bias", count).to(kernels.device, torch.float32, copy=True)
        self._experts = [
            load_gated_mlp(kernels, weights / f"experts.{index}", hidden, inner, shard=shard) for index in range(count)
        ]
        self._shared = load_gated_mlp(
            kernels, weights / "shared_experts", hidden, inner * sizes.n_shared_experts, shard=shard
        )

    def __call__(self, x: Tensor) -> Tensor:
        """Maps [rows, hidden_size] to the same shape. It reads the routing on the host, so no CUDA graph can run it."""
        x = self._norm(x)
        topk_ids, topk_weights = self._route(x)
        sorted_ids, order = topk_ids.flatten().sort(stable=True)
        used_experts, counts = (each.tolist() for each in sorted_ids.unique_consecutive(return_counts=True))
        out = self._shared(x)
        for expert, picks in zip(used_experts, order.split(counts), strict=True):  # `picks` index the flattened top-k
            rows = picks // topk_ids.shape[1]
            out.index_add_(0, rows, self._experts[expert](x[rows]) * topk_weights.flatten()[picks, None].to(x.dtype))
        return out

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        residual += self(x)

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's experts and their weights, both [rows, num_experts_per_tok].

        Experts come only from the row's best `topk_group` groups, ranked by the sum of their two highest scores. The
        correction bias affects which experts are chosen, and not their weights.
        """
        sizes = self._sizes
        scores = (x.float() @ self._router.T).sigmoid()
        groups = (scores + self._bias).unflatten(1, (sizes.n_group or 1, -1))
        group_ranks = groups.topk(2).values.sum(dim=2).argsort(descending=True).argsort()
        groups[group_ranks >= (sizes.topk_group or 1)] = -math.inf
        topk_ids = groups.flatten(1).topk(sizes.num_experts_per_tok).indices
        topk_weights = scores.gather(1, topk_ids)
        if sizes.norm_topk_prob:
            topk_weights /= topk_weights.sum(dim=1, keepdim=True) + 1e-20
        return topk_ids, topk_weights * sizes.routed_scaling_factor
