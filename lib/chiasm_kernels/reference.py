"""The reference implementation of every operation, in plain PyTorch.

The tuned kernels are tested against it, and fall back to it. In shapes, `rows` counts the tokens (or image patches) of
a batch, concatenated with no padding.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from chiasm_kernels.quantized import QuantizedWeight, dequantize
from chiasm_kernels.transfers import upload


@dataclass(frozen=True)
class PagedBatch:
    """Attention metadata for one step over the paged KV cache. Rows are grouped by sequence; all tensors are int32."""

    cu_seqlens_q: Tensor  # [sequences + 1]: each sequence's first row, and then the number of rows
    context_lengths: Tensor  # [sequences], including this step's tokens
    block_tables: Tensor  # [sequences, max blocks]
    slot_mapping: Tensor  # [rows]: where each row's key and value go, as block * block_size + offset

    # These are on the host, so that GPU launches can be sized without reading the tensors.
    num_decodes: int = 0  # this many sequences at the start of the batch have one row each
    max_query_len: int = 0  # the most rows that one sequence has, or 0 if unknown


@dataclass(frozen=True)
class SamplingMetadata:
    """The sampling parameters for each row of logits. All tensors are [rows], and on the host."""

    temperature: Tensor  # 0 is greedy
    top_k: Tensor  # int64; 0 keeps all
    top_p: Tensor
    min_p: Tensor
    keys: Tensor  # int64; the random seed of each row, and its only source of randomness


@dataclass(frozen=True)
class CacheShape:
    """The shape of one block of one layer's KV cache."""

    block_size: int
    kv_heads: int
    head_dim: int
    # For multi-head latent attention. The values equal the keys, so a backend may store only the keys: the RoPE
    # dimensions, in which the two would differ, are never read from the output.
    is_latent: bool = False


@dataclass(frozen=True)
class Norm:
    """An RMSNorm or a LayerNorm over the last axis."""

    kernels: "Kernels"
    params: Tensor  # [1, width] for an RMSNorm: its weights. [2, width] for a LayerNorm: its weights and biases
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.normalize(x, self)

    def apply_in_place(self, view: Tensor) -> None:
        """Normalizes `view` in place. It need not be contiguous."""
        view.copy_(self(view.contiguous()))


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "swiglu": lambda x: functional.silu(x.chunk(2, dim=-1)[0]) * x.chunk(2, dim=-1)[1],
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
}


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes [outputs, inputs] symmetrically to int8. Returns the codes and float32 scales, [outputs]."""
    scales = torch.maximum(weight.amax(dim=1), -weight.amin(dim=1)).float().clamp(min=1e-30) / 127
    # In chunks, because a float32 copy of the whole matrix may not fit in memory.
    chunks = zip(weight.split(1024), scales[:, None].split(1024), strict=True)
    return torch.cat([(rows / scale).round_().to(torch.int8) for rows, scale in chunks]), scales


class Linear:
    """Computes `activation(norm(x) @ weight.T + bias)`, from [rows, inputs] to [rows, outputs].

    The matmul runs in the kernels' dtype, and the result has the dtype of `x`. With "swiglu", the weight holds the
    gate's rows and then the up projection's, and the result has half as many columns as the weight has rows.
    """

    def __init__(
        self,
        kernels: "Kernels",
        weight: Tensor | QuantizedWeight,
        bias: Tensor | None,
        norm: Norm | None,
        activation: str,
    ) -> None:
        self._kernels = kernels
        self._weight = weight
        self._bias = bias
        self._norm = norm
        self._activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        normalized = self._norm(x) if self._norm else x
        projected = self._kernels.matmul(normalized.to(self._kernels.dtype), self._weight, self._bias)
        return self._kernels.activate(projected.to(x.dtype), self._activation)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        """Adds `self(x)` to `residual` in place, fused into the matmul where possible."""
        if isinstance(self._weight, Tensor) and self._bias is None and not (self._norm or self._activation):
            residual.addmm_(x, self._weight.T)
        else:
            residual += self(x)


class LayerCache:
    """One layer's paged KV cache, and attention over it."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self._keys = keys  # [blocks, block_size, kv_heads, head_dim]
        self._values = values

    def attend(self, qkv: Tensor, cos: Tensor, sin: Tensor, batch: PagedBatch) -> Tensor:
        """Applies RoPE to queries and keys, writes keys and values to the cache, and runs causal attention.

        `qkv` is [rows, heads + 2 * kv_heads, head_dim] and may be overwritten. `cos` and `sin` are float32 [rows,
        pairs], and rotate dimension i with i + pairs. The result is [rows, heads * head_dim].

        All rows are written before any attends, so a sequence may read a block that another fills in the same step.
        """
        kv_heads = self._keys.shape[2]
        queries, keys, values = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        queries = _apply_rope(queries, cos, sin)
        # Keys are written last, because in a latent cache keys and values are one tensor.
        self._values.flatten(0, 1)[batch.slot_mapping] = values
        self._keys.flatten(0, 1)[batch.slot_mapping] = _apply_rope(keys, cos, sin)

        results = []
        chunks = queries.split(batch.cu_seqlens_q.diff().tolist())
        for chunk, table, length in zip(chunks, batch.block_tables, batch.context_lengths.tolist(), strict=True):
            visible = torch.ones(len(chunk), length, dtype=torch.bool, device=qkv.device)
            attended = functional.scaled_dot_product_attention(
                chunk.transpose(0, 1),
                self._keys[table].flatten(0, 1)[:length].transpose(0, 1),
                self._values[table].flatten(0, 1)[:length].transpose(0, 1),
                attn_mask=visible.tril(length - len(chunk)),
                enable_gqa=True,
            )
            results.append(attended.transpose(0, 1).flatten(1))
        return torch.cat(results)


class DenseLayer(NamedTuple):
    """A transformer layer made of only these four linear layers and attention, which `run_layers` can run."""

    qkv: Linear
    attention_out: Linear
    up: Linear
    down: Linear


class Kernels:
    """The operations that models are built from. Subclasses override them with tuned kernels."""

    def __init__(self, device: torch.device, dtype: torch.dtype, quantization: str = "none") -> None:
        self.device = device
        self.quantization = quantization
        self.dtype = dtype
        self.dtype_name = str(dtype).removeprefix("torch.")
        self.activation_dtype = dtype
        self.supports_cuda_graphs = False

    def as_activations(self, tensor: Tensor) -> Tensor:
        """Returns a contiguous copy of an input or a small weight, with the device and dtype of activations."""
        return tensor.to(self.device, self.activation_dtype, copy=True, memory_format=torch.contiguous_format)

    def storage_dtype(self, checkpoint_dtype: torch.dtype) -> torch.dtype:
        """Returns the dtype in which a weight matrix of `checkpoint_dtype` is kept in memory."""
        return self.dtype

    def linear(
        self,
        weight: Tensor | QuantizedWeight,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        activation: str = "",
    ) -> Linear:
        """Builds a linear layer from copies of `weight`, [outputs, inputs], and `bias`, [outputs]."""
        if self.quantization == "int8":  # simulated: the weights get int8's error, and are no smaller or faster
            codes, scales = quantize(dequantize(weight, torch.float32))
            weight = codes * scales[:, None]
        if bias is not None:
            bias = bias.to(self.device, self.dtype, copy=True)
        if isinstance(weight, QuantizedWeight):
            weight = weight.copy_to(self.device)
        else:
            weight = weight.to(self.device, self.dtype, copy=True)
        return Linear(self, weight, bias, norm, activation)

    def matmul(self, x: Tensor, weight: Tensor | QuantizedWeight, bias: Tensor | None) -> Tensor:
        """Returns `x @ weight.T + bias`, from [rows, inputs] to [rows, outputs]."""
        return functional.linear(x, dequantize(weight, self.dtype), bias)

    def activate(self, x: Tensor, activation: str) -> Tensor:
        return ACTIVATIONS[activation](x)

    def cache_block_bytes(self, shape: CacheShape) -> int:
        """Returns the memory that one block of one layer's KV cache takes."""
        tensors = 1 if shape.is_latent else 2
        return tensors * shape.block_size * shape.kv_heads * shape.head_dim * self.dtype.itemsize

    def layer_cache(self, blocks: int, shape: CacheShape) -> LayerCache:
        """Allocates one layer's KV cache."""
        return LayerCache(*self._allocate_cache(blocks, shape))

    def _allocate_cache(self, blocks: int, shape: CacheShape) -> tuple[Tensor, Tensor]:
        """Returns keys and values, each [blocks, block_size, kv_heads, head_dim]. If latent, they share memory."""
        tensors = 1 if shape.is_latent else 2
        size = (tensors, blocks, shape.block_size, shape.kv_heads, shape.head_dim)
        store = torch.empty(size, dtype=self.dtype, device=self.device)
        return store[0], store[-1]

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        if len(norm.params) > 1:
            return functional.layer_norm(x, x.shape[-1:], norm.params[0], norm.params[1], norm.eps)
        return functional.rms_norm(x.float(), x.shape[-1:], eps=norm.eps).to(x.dtype) * norm.params[0]

    def run_layers(
        self,
        layers: Iterable[tuple[DenseLayer, LayerCache]],
        hidden: Tensor,
        cos: Tensor,
        sin: Tensor,
        batch: PagedBatch,
        head_dim: int,
    ) -> None:
        """Runs the layers in turn, updating `hidden`, [rows, hidden_size], in place."""
        for layer, cache in layers:
            qkv = layer.qkv(hidden).view(len(hidden), -1, head_dim)
            layer.attention_out.add_to(hidden, cache.attend(qkv, cos, sin, batch))
            layer.down.add_to(hidden, layer.up(hidden))

    def full_attention(self, qkv: Tensor, lengths: list[int], cos: Tensor, sin: Tensor) -> Tensor:
        """Runs bidirectional attention within each sequence, with no KV cache, as a vision tower does.

        `qkv` is [rows, 3, heads, head_dim] and may be overwritten; `lengths` splits its rows into sequences. `cos` and
        `sin` are as in `LayerCache.attend`, and have zero pairs if there is no RoPE. The result is [rows, heads *
        head_dim].
        """
        parts = [_apply_rope(qkv[:, 0], cos, sin), _apply_rope(qkv[:, 1], cos, sin), qkv[:, 2]]
        results, start = [], 0
        for length, same_length in groupby(lengths):
            end = start + length * len(list(same_length))
            queries, keys, values = (part[start:end].unflatten(0, (-1, length)).transpose(1, 2) for part in parts)
            results.append(functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(0, 1))
            start = end
        return torch.cat(results).flatten(1)

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        """Samples a token for each row of `logits`, float32 [rows, vocab_size], and returns int64 [rows].

        The filters apply in the order min_p, top_k, top_p. `logits` may be overwritten. Nothing here synchronizes with
        the device.
        """
        if not metadata.temperature.any():
            return logits.argmax(dim=-1)
        settings = metadata.temperature, metadata.top_k, metadata.top_p, metadata.min_p
        temperature, top_k, top_p, min_p = (upload(each, self.device)[:, None] for each in settings)
        # Unnormalized: the most likely token has 1.
        probs = ((logits - logits.amax(dim=-1, keepdim=True)) / temperature.clamp(min=1e-30)).exp()
        probs *= probs >= min_p  # zeroes the tokens that are filtered out
        if ((metadata.top_k > 0) | (metadata.top_p < 1)).any():
            probs *= probs >= _top_k_top_p_threshold(probs, top_k, top_p)
        drawn = self.gumbel_argmax(probs, upload(metadata.keys, self.device))
        return torch.where(temperature[:, 0] > 0, drawn, logits.argmax(dim=-1))

    def gumbel_argmax(self, probs: Tensor, keys: Tensor) -> Tensor:
        """Samples an index from each row of unnormalized `probs`, [rows, vocab_size], by the Gumbel-max trick.

        Each token gets exponential noise that depends only on the row's key and the token id, and the largest ratio of
        probability to noise wins. Unlike in sampling from the cumulative sum, a rounding error changes the result only
        at a near-tie.
        """
        return (probs / -torch.log1p(-_uniform(keys, probs.shape[1]))).argmax(dim=-1)


def _top_k_top_p_threshold(probs: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Returns the smallest probability that top-k and then top-p keep in each row, as [rows, 1]."""
    vocab_size, ranked = probs.shape[1], probs.sort(dim=-1, descending=True).values
    last_rank = torch.where(top_k > 0, top_k, vocab_size).clamp(max=vocab_size) - 1
    ranked *= ranked >= ranked.gather(1, last_rank)
    mass = ranked.cumsum(dim=-1, dtype=torch.float64)
    nucleus_end = (mass < top_p * mass[:, -1:]).sum(dim=-1, keepdim=True)
    return ranked.gather(1, torch.minimum(last_rank, nucleus_end))


def _apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates dimension i of [rows, heads, head_dim] with i + pairs. Dimensions from 2 * pairs on are unchanged."""
    pairs = cos.shape[1]
    first, second, rest = heads.float().split([pairs, pairs, heads.shape[2] - 2 * pairs], dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(heads.dtype)


# SplitMix64's constants, as signed integers because torch has no unsigned arithmetic.
SPLITMIX = (0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def _uniform(keys: Tensor, count: int) -> Tensor:
    """Returns float64 [len(keys), count], uniform in (0, 1). Each number is a SplitMix64 hash of its key and column."""
    state = keys[:, None] + torch.arange(count, device=keys.device) * SPLITMIX[0]
    state = (state ^ ((state >> 30) & (2**34 - 1))) * SPLITMIX[1]
    state = (state ^ ((state >> 27) & (2**37 - 1))) * SPLITMIX[2]
    return (((state >> 24) & (2**40 - 1)).double() + 0.5) / 2**40
