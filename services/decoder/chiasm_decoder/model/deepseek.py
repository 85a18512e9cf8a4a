"""DeepSeek-V3's latent attention and its experts."""

import math

import torch
from torch import Tensor

from chiasm_decoder.model.config import ModelConfig
from chiasm_kernels.modules import load_gated_mlp, load_linear, load_rms_norm
from chiasm_kernels.quantized import widened
from chiasm_kernels.reference import Kernels, LayerCache, Linear, Norm, PagedBatch
from chiasm_kernels.shard import Shard
from chiasm_kernels.weights import Weights

_LATENT_EPS = 1e-6


class LatentAttention:
    """The cache holds one short vector a token: its rotary key and its latent.

    No head's keys or values are ever made. Queries are moved into the latent space instead, and results out of it.
    """

    def __init__(self, kernels: Kernels, weights: Weights, config: ModelConfig, norm: Norm, shard: Shard) -> None:
        self._norm = norm
        sizes, weights, hidden, heads = config.published, weights / "self_attn", config.hidden_size, config.heads
        self._rotary, self._plain, rank = sizes.qk_rope_head_dim, sizes.qk_nope_head_dim, sizes.kv_lora_rank
        self._is_interleaved = sizes.rope_interleave
        self.width = heads * sizes.v_head_dim
        query_width = heads * (self._plain + self._rotary)
        own = shard.rows(heads, self._plain + self._rotary)
        self._to_queries: list[Norm | Linear]
        if query_rank := sizes.q_lora_rank:
            self._to_queries = [
                load_linear(kernels, weights, ["q_a_proj"], [query_rank], hidden),
                load_rms_norm(kernels, weights / "q_a_layernorm", query_rank, _LATENT_EPS),
                load_linear(kernels, weights, ["q_b_proj"], [query_width], query_rank, rows=own),
            ]
        else:
            self._to_queries = [load_linear(kernels, weights, ["q_proj"], [query_width], hidden, rows=own)]
        self._compress = load_linear(kernels, weights, ["kv_a_proj_with_mqa"], [rank, self._rotary], hidden)
        self._latent_norm = load_rms_norm(kernels, weights / "kv_a_layernorm", rank, _LATENT_EPS)
        each = self._plain + sizes.v_head_dim
        published = (weights / "kv_b_proj").matrix(heads * each, rank, shard.rows(heads, each))
        expand = widened(published, torch.float32).unflatten(0, (-1, each))
        self._into_latent, self._out_of_latent = map(
            kernels.activations, expand.split([self._plain, sizes.v_head_dim], dim=1)
        )

        rope = sizes.rope_parameters
        warmth = 1 + 0.1 * rope.get("mscale_all_dim", 0) * math.log(max(1, rope.get("factor", 1)))  # YaRN's
        # The kernel divides by the root of its own width, which here is the latent's.
        self._scale = warmth**2 * math.sqrt((self._rotary + rank) / (self._rotary + self._plain))

    def __call__(self, x: Tensor, cache: LayerCache, cos: Tensor, sin: Tensor, batch: PagedBatch) -> Tensor:
        queries = x = self._norm(x)
        for step in self._to_queries:
            queries = step(queries)
        plain, rotary = queries.unflatten(1, (len(self._into_latent), -1)).split([self._plain, self._rotary], dim=2)
        queries = torch.cat([self._halved(rotary), torch.einsum("rhd,hdl->rhl", plain, self._into_latent)], dim=2)

        compressed = self._compress(x)[:, None]
        latent, rotary = compressed[..., : -self._rotary], compressed[..., -self._rotary :]
        self._latent_norm.update(latent)
        key = torch.cat([self._halved(rotary), latent], dim=2)
        mixed = cache.attend(torch.cat([queries * self._scale, key, key], dim=1).contiguous(), cos, sin, batch)
        mixed = mixed.view_as(queries.contiguous())[..., self._rotary :]
        return torch.einsum("rhl,hdl->rhd", mixed, self._out_of_latent).flatten(1).contiguous()

    def _halved(self, rotary: Tensor) -> Tensor:
        """The kernels turn dimension i with i + pairs."""
        return torch.cat([rotary[..., 0::2], rotary[..., 1::2]], dim=-1) if self._is_interleaved else rotary


class Experts:
    """Called and added to a residual like an MLP. Each rank has a part of every expert."""

    def __init__(self, kernels: Kernels, weights: Weights, config: ModelConfig, norm: Norm, shard: Shard) -> None:
        self._norm = norm
        self._sizes = sizes = config.published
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
        chosen, shares = self._route(x := self._norm(x))
        experts, order = chosen.flatten().sort(stable=True)
        busy, counts = (each.tolist() for each in experts.unique_consecutive(return_counts=True))
        out = self._shared(x)
        for expert, picks in zip(busy, order.split(counts), strict=True):
            rows = picks // chosen.shape[1]
            out.index_add_(0, rows, self._experts[expert](x[rows]) * shares.flatten()[picks, None].to(x.dtype))
        return out

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        residual += self(x)

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts, from its best groups only, and their shares. The bias steers the choice alone."""
        sizes, scores = self._sizes, (x.float() @ self._router.T).sigmoid()
        groups = (scores + self._bias).unflatten(1, (sizes.n_group or 1, -1))
        ranks = groups.topk(2).values.sum(dim=2).argsort(descending=True).argsort()
        groups[ranks >= (sizes.topk_group or 1)] = -math.inf
        chosen = groups.flatten(1).topk(sizes.num_experts_per_tok).indices
        shares = scores.gather(1, chosen)
        if sizes.norm_topk_prob:
            shares /= shares.sum(dim=1, keepdim=True) + 1e-20
        return chosen, shares * sizes.routed_scaling_factor
