"""The tuned CPU path. Activations are float32 between operations; the dtype sets what goes into a product."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chiasm_kernels.cpu import attention, elementwise, sampling
from chiasm_kernels.cpu.jit import HAS_BFLOAT16_PRODUCTS, HAS_INT8_PRODUCTS
from chiasm_kernels.cpu.linear import PanelLinear
from chiasm_kernels.cpu.memory import Arena, scratch
from chiasm_kernels.cpu.quantized import PackedLinear
from chiasm_kernels.quantized import QuantizedWeight, widened
from chiasm_kernels.reference import CacheShape, Kernels, LayerCache, Linear, Norm, PagedBatch, SamplingMetadata


class CpuKernels(Kernels):
    def __init__(self, dtype: torch.dtype, quantization: str = "none") -> None:
        super().__init__(torch.device("cpu"), dtype, quantization)
        self.activation_dtype = torch.float32
        self._arena = Arena()

    def storage_dtype(self, published: torch.dtype) -> torch.dtype:
        return published if published == torch.bfloat16 else self.dtype

    def linear(
        self,
        weight: Tensor | QuantizedWeight,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        activation: str = "",
    ) -> Linear:
        if self.quantization == "int8":
            weight = widened(weight, torch.float32) if isinstance(weight, QuantizedWeight) else weight
            return PanelLinear(self._arena, weight, bias, norm, activation, torch.int8, HAS_INT8_PRODUCTS)
        if isinstance(weight, QuantizedWeight):
            return PackedLinear(weight, bias, norm, activation)
        narrows = self.dtype == torch.bfloat16 and HAS_BFLOAT16_PRODUCTS
        return PanelLinear(self._arena, weight, bias, norm, activation, self.storage_dtype(weight.dtype), narrows)

    def cache_block_bytes(self, shape: CacheShape) -> int:
        items, pages = attention.page_layout(shape, self.dtype)
        return shape.kv_heads * sum(map(math.prod, pages)) * items.itemsize

    def layer_cache(self, blocks: int, shape: CacheShape) -> LayerCache:
        return attention.TiledLayerCache.empty(blocks, shape, self.dtype)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        out = torch.empty(x.shape)
        elementwise.normalize_rows(
            out.view(-1, x.shape[-1]).numpy(), x.view(-1, x.shape[-1]).numpy(), norm.values.numpy(), norm.eps
        )
        return out

    def run_layers(
        self,
        layers: Iterable[tuple[Any, Any]],
        hidden: Tensor,
        cos: Tensor,
        sin: Tensor,
        batch: PagedBatch,
        head_dim: int,
    ) -> None:
        """Converts and allocates once. Streaming the weights empties the caches, so Python between kernels is slow."""
        rows, step = hidden.numpy(), None
        for layer, cache in layers:
            if step is None:
                step, widths = (
                    cache.describe_step(cos, sin, batch),
                    (layer.qkv.columns, layer.attention_out.inputs, layer.up.columns),
                )
                qkv, attended, inner = (torch.empty(len(rows), width).numpy() for width in widths)
                heads = qkv.reshape(len(rows), -1, head_dim)
            layer.qkv.multiply(qkv, rows, False)
            cache.attend_into(attended, heads, step)
            layer.attention_out.multiply(rows, attended, True)
            layer.up.multiply(inner, rows, False)
            layer.down.multiply(rows, inner, True)

    def full_attention(self, qkv: Tensor, lengths: list[int], cos: Tensor, sin: Tensor) -> Tensor:
        return attention.full_attention(qkv, lengths, cos, sin, self.dtype)

    def sample(self, logits: Tensor, draws: SamplingMetadata) -> Tensor:
        tokens = logits.numpy().argmax(axis=1)
        settings = (draws.temperature, draws.top_k, draws.top_p, draws.min_p, draws.keys)
        weights = scratch("odds", np.float32, logits.shape[1])
        sampling.draw(tokens, logits.numpy(), *(column.numpy() for column in settings), weights)
        return torch.from_numpy(tokens)
