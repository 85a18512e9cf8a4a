"""DeepSeek-V3's multi-head latent attention (MLA)."""

import math

import torch
from torch import Tensor

from chiasm_decoder.model.config import ModelConfig
from chiasm_kernels.modules import load_linear, load_rms_norm
from chiasm_kernels.quantized import dequantize
from chiasm_kernels.reference import Kernels, LayerCache, Linear, Norm, PagedBatch
from chiasm_kernels.shard import Shard
from chiasm_kernels.weights import Weights

_LATENT_EPS = 1e-6


class MultiHeadLatentAttention:
    """This rank's heads of one layer's MLA, from the input norm up to, not including, the output projection.

    The KV cache holds one short vector for each token: its RoPE key and its latent. Per-head keys and values are never
    computed. Instead `kv_b_proj` is absorbed: queries are projected into the latent space, and results out of it.
    """

    def __init__(self, kernels: Kernels, weights: Weights, config: ModelConfig, norm: Norm, shard: Shard) -> None:
        sizes, hidden, heads = config.hf_config, config.hidden_size, config.heads
        weights = weights / "self_attn"
        latent_dim = sizes.kv_lora_rank
        self._norm = norm
        self._rope_dim, self._nope_dim = sizes.qk_rope_head_dim, sizes.qk_nope_head_dim
        self._rope_interleaved = sizes.rope_interleave
        self.output_width = heads * sizes.v_head_dim  # of all ranks together

        query_width = heads * (self._nope_dim + self._rope_dim)
        query_rows = shard.local_rows(heads, self._nope_dim + self._rope_dim)
        self._to_queries: list[Norm | Linear]
        if query_rank := sizes.q_lora_rank:
            self._to_queries = [
                load_linear(kernels, weights, ["q_a_proj"], [query_rank], hidden),
                load_rms_norm(kernels, weights / "q_a_layernorm", query_rank, _LATENT_EPS),
                load_linear(kernels, weights, ["q_b_proj"], [query_width], query_rank, rows=query_rows),
            ]
        else:
            self._to_queries = [load_linear(kernels, weights, ["q_proj"], [query_width], hidden, rows=query_rows)]

        self._compress = load_linear(kernels, weights, ["kv_a_proj_with_mqa"], [latent_dim, self._rope_dim], hidden)
        self._latent_norm = load_rms_norm(kernels, weights / "kv_a_layernorm", latent_dim, _LATENT_EPS)
        head_rows = self._nope_dim + sizes.v_head_dim
        kv_b = (weights / "kv_b_proj").matrix(heads * head_rows, latent_dim, shard.local_rows(heads, head_rows))
        by_head = dequantize(kv_b, torch.float32).unflatten(0, (-1, head_rows))
        key_part, value_part = by_head.split([self._nope_dim, sizes.v_head_dim], dim=1)
        self._into_latent = kernels.as_activations(key_part)  # [local heads, nope_dim, latent_dim]
        self._out_of_latent = kernels.as_activations(value_part)  # [local heads, v_head_dim, latent_dim]

        rope = sizes.rope_parameters
        mscale = 1 + 0.1 * rope.get("mscale_all_dim", 0) * math.log(max(1, rope.get("factor", 1)))  # from YaRN
        # The attention kernel divides by the square root of the head size that it sees, rope_dim + latent_dim. Scaling
        # the queries turns that into the model's own head size.
        self._scale = mscale**2 * math.sqrt((self._rope_dim + latent_dim) / (self._rope_dim + self._nope_dim))

    def __call__(self, x: Tensor, cache: LayerCache, cos: Tensor, sin: Tensor, batch: PagedBatch) -> Tensor:
        """Maps [rows, hidden_size] to [rows, local heads * v_head_dim], and writes each row's latent to `cache`."""
        queries = x = self._norm(x)
        for operation in self._to_queries:
            queries = operation(queries)
        queries = queries.unflatten(1, (len(self._into_latent), -1))
        q_nope, q_rope = queries.split([self._nope_dim, self._rope_dim], dim=2)
        q_latent = torch.einsum("rhd,hdl->rhl", q_nope, self._into_latent)
        queries = torch.cat([self._deinterleave(q_rope), q_latent], dim=2)  # [rows, heads, rope_dim + latent_dim]

        compressed = self._compress(x)[:, None]
        latent, k_rope = compressed[..., : -self._rope_dim], compressed[..., -self._rope_dim :]
        self._latent_norm.apply_in_place(latent)
        key = torch.cat([self._deinterleave(k_rope), latent], dim=2)  # [rows, 1, rope_dim + latent_dim]; also the value

        attended = cache.attend(torch.cat([queries * self._scale, key, key], dim=1).contiguous(), cos, sin, batch)
        attended = attended.view_as(queries.contiguous())[..., self._rope_dim :]
        return torch.einsum("rhl,hdl->rhd", attended, self._out_of_latent).flatten(1).contiguous()

    def _deinterleave(self, rope_part: Tensor) -> Tensor:
        """Reorders interleaved RoPE dimensions for the kernels, which rotate dimension i with i + pairs."""
        if not self._rope_interleaved:
            return rope_part
        return torch.cat([rope_part[..., 0::2], rope_part[..., 1::2]], dim=-1)
