"""Every operation in ordinary torch: the reference for the tuned kernels, and their fallback."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from chiasm_kernels.quantized import QuantizedWeight, widened
from chiasm_kernels.transfers import upload


@dataclass(frozen=True)
class PagedBatch:
    """Where the rows of one step belong. Rows are grouped by sequence; all tensors are int32."""

    cu_seqlens_q: Tensor  # [sequences + 1]
    context_lengths: Tensor  # [sequences], counting this step's rows
    block_tables: Tensor  # [sequences, most blocks]
    slots: Tensor  # [rows], block * block_size + offset
    # So that a GPU's launches can be sized without reading the tensors:
    singles: int = 0  # this many sequences at the start have one row each
    most_rows: int = 0  # of any one sequence, if it is known


@dataclass(frozen=True)
class SamplingMetadata:
    """How to pick a token from each row of logits. All tensors are [rows], and on the host."""

    temperature: Tensor  # 0 is greedy
    top_k: Tensor  # int64; 0 keeps all
    top_p: Tensor
    min_p: Tensor
    keys: Tensor  # int64; a draw's only source of randomness


@dataclass(frozen=True)
class CacheShape:
    block_size: int
    kv_heads: int
    head_dim: int
    is_latent: bool = False  # values are the keys, and may be kept once; nobody reads their rotated part


@dataclass(frozen=True)
class Norm:
    kernels: "Kernels"
    values: Tensor  # a row of weights for an RMSNorm; a LayerNorm has a second, of biases
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.normalize(x, self)

    def update(self, view: Tensor) -> None:
        """In place, along the last axis of any view."""
        view.copy_(self(view.contiguous()))


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "swiglu": lambda x: functional.silu(x.chunk(2, dim=-1)[0]) * x.chunk(2, dim=-1)[1],
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
}


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 codes, and a scale for each row."""
    scales = torch.maximum(weight.amax(dim=1), -weight.amin(dim=1)).float().clamp(min=1e-30) / 127
    bands = zip(weight.split(1024), scales[:, None].split(1024), strict=True)  # a float32 copy of it all may not fit
    return torch.cat([(rows / scale).round_().to(torch.int8) for rows, scale in bands]), scales


class Linear:
    """activation(norm(x) @ weight.T + bias), multiplied in the kernels' dtype and returned in x's."""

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
        product = self._kernels.multiply(normalized.to(self._kernels.dtype), self._weight, self._bias)
        return self._kernels.activate(product.to(x.dtype), self._activation)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if isinstance(self._weight, Tensor) and self._bias is None and not (self._norm or self._activation):
            residual.addmm_(x, self._weight.T)
        else:
            residual += self(x)


class LayerCache:
    """One layer's paged keys and values."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self._keys = keys  # [blocks, block_size, kv_heads, head_dim]
        self._values = values

    def attend(self, qkv: Tensor, cos: Tensor, sin: Tensor, batch: PagedBatch) -> Tensor:
        """Rotate queries and keys, store keys and values, then attend causally.

        qkv is [rows, heads + 2 * kv_heads, head_dim] and may be overwritten. cos and sin are float32
        [rows, pairs], and turn dimension i with i + pairs. The result is [rows, heads * head_dim].
        All rows are stored before any attends, so a sequence may read a block that another is filling.
        """
        kv_heads = self._keys.shape[2]
        queries, keys, values = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        queries = _rotate(queries, cos, sin)
        self._values.flatten(0, 1)[batch.slots] = values
        self._keys.flatten(0, 1)[batch.slots] = _rotate(keys, cos, sin)  # last, because the two may be one tensor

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
    """A layer that is nothing but these products and attention."""

    qkv: Linear
    attention_out: Linear
    up: Linear
    down: Linear


class Kernels:
    def __init__(self, device: torch.device, dtype: torch.dtype, quantization: str = "none") -> None:
        self.device = device
        self.quantization = quantization
        self.dtype = dtype
        self.dtype_name = str(dtype).removeprefix("torch.")
        self.activation_dtype = dtype
        self.can_be_captured = False  # in a CUDA graph

    def activations(self, tensor: Tensor) -> Tensor:
        """A contiguous copy of an input or a small weight, in the form that the operations take."""
        return tensor.to(self.device, self.activation_dtype, copy=True, memory_format=torch.contiguous_format)

    def storage_dtype(self, published: torch.dtype) -> torch.dtype:
        """The dtype in which a matrix from a checkpoint is kept."""
        return self.dtype

    def linear(
        self,
        weight: Tensor | QuantizedWeight,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        activation: str = "",
    ) -> Linear:
        if self.quantization == "int8":  # the same rounding, with none of the gain
            codes, scales = quantize(widened(weight, torch.float32))
            weight = codes * scales[:, None]
        if bias is not None:
            bias = bias.to(self.device, self.dtype, copy=True)
        kept = (
            weight.moved(self.device)
            if isinstance(weight, QuantizedWeight)
            else weight.to(self.device, self.dtype, copy=True)
        )
        return Linear(self, kept, bias, norm, activation)

    def multiply(self, x: Tensor, weight: Tensor | QuantizedWeight, bias: Tensor | None) -> Tensor:
        return functional.linear(x, widened(weight, self.dtype), bias)

    def activate(self, x: Tensor, activation: str) -> Tensor:
        return ACTIVATIONS[activation](x)

    def cache_block_bytes(self, shape: CacheShape) -> int:
        return (2 - shape.is_latent) * shape.block_size * shape.kv_heads * shape.head_dim * self.dtype.itemsize

    def layer_cache(self, blocks: int, shape: CacheShape) -> LayerCache:
        return LayerCache(*self._pages(blocks, shape))

    def _pages(self, blocks: int, shape: CacheShape) -> tuple[Tensor, Tensor]:
        size = (2 - shape.is_latent, blocks, shape.block_size, shape.kv_heads, shape.head_dim)
        store = torch.empty(size, dtype=self.dtype, device=self.device)
        return store[0], store[-1]

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        if len(norm.values) > 1:
            return functional.layer_norm(x, x.shape[-1:], norm.values[0], norm.values[1], norm.eps)
        return functional.rms_norm(x.float(), x.shape[-1:], eps=norm.eps).to(x.dtype) * norm.values[0]

    def run_layers(
        self,
        layers: Iterable[tuple[DenseLayer, LayerCache]],
        hidden: Tensor,
        cos: Tensor,
        sin: Tensor,
        batch: PagedBatch,
        head_dim: int,
    ) -> None:
        """In place, on [rows, hidden_size]."""
        for layer, cache in layers:
            qkv = layer.qkv(hidden).view(len(hidden), -1, head_dim)
            layer.attention_out.add_to(hidden, cache.attend(qkv, cos, sin, batch))
            layer.down.add_to(hidden, layer.up(hidden))

    def full_attention(self, qkv: Tensor, lengths: list[int], cos: Tensor, sin: Tensor) -> Tensor:
        """Unmasked attention within each run of rows: [rows, 3, heads, dim] to [rows, heads * dim].

        cos and sin are as in `LayerCache.attend`, perhaps with no pairs. qkv may be overwritten.
        """
        parts = [_rotate(qkv[:, 0], cos, sin), _rotate(qkv[:, 1], cos, sin), qkv[:, 2]]
        results, start = [], 0
        for length, run in groupby(lengths):
            end = start + length * len(list(run))
            queries, keys, values = (part[start:end].unflatten(0, (-1, length)).transpose(1, 2) for part in parts)
            results.append(functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(0, 1))
            start = end
        return torch.cat(results).flatten(1)

    def sample(self, logits: Tensor, draws: SamplingMetadata) -> Tensor:
        """One token for each row of float32 logits, filtered by min_p, then top_k, then top_p.

        The logits may be overwritten. Nothing here waits for the device.
        """
        if not draws.temperature.any():
            return logits.argmax(dim=-1)
        settings = draws.temperature, draws.top_k, draws.top_p, draws.min_p
        temperature, top_k, top_p, min_p = (upload(each, self.device)[:, None] for each in settings)
        weights = ((logits - logits.amax(dim=-1, keepdim=True)) / temperature.clamp(min=1e-30)).exp()
        weights *= weights >= min_p
        if ((draws.top_k > 0) | (draws.top_p < 1)).any():
            weights *= weights >= _least_kept(weights, top_k, top_p)
        drawn = self.race(weights, upload(draws.keys, self.device))
        return torch.where(temperature[:, 0] > 0, drawn, logits.argmax(dim=-1))

    def race(self, weights: Tensor, keys: Tensor) -> Tensor:
        """Each token gets an exponential waiting time from (key, token id), and the best ratio of weight to time wins.

        Unlike a walk along the cumulative sum, rounding only matters at a near-tie.
        """
        return (weights / -torch.log1p(-_uniform(keys, weights.shape[1]))).argmax(dim=-1)


def _least_kept(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    vocabulary, ranked = weights.shape[1], weights.sort(dim=-1, descending=True).values
    last_rank = torch.where(top_k > 0, top_k, vocabulary).clamp(max=vocabulary) - 1
    ranked *= ranked >= ranked.gather(1, last_rank)
    mass = ranked.cumsum(dim=-1, dtype=torch.float64)
    nucleus_end = (mass < top_p * mass[:, -1:]).sum(dim=-1, keepdim=True)
    return ranked.gather(1, torch.minimum(last_rank, nucleus_end))


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = cos.shape[1]
    first, second, rest = heads.float().split([pairs, pairs, heads.shape[2] - 2 * pairs], dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(heads.dtype)


# SplitMix64's constants, as signed integers because torch has no unsigned arithmetic.
SPLITMIX = (0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def _uniform(keys: Tensor, count: int) -> Tensor:
    """[keys, count] float64 numbers in (0, 1)."""
    state = keys[:, None] + torch.arange(count, device=keys.device) * SPLITMIX[0]
    state = (state ^ ((state >> 30) & (2**34 - 1))) * SPLITMIX[1]
    state = (state ^ ((state >> 27) & (2**37 - 1))) * SPLITMIX[2]
    return (((state >> 24) & (2**40 - 1)).double() + 0.5) / 2**40
