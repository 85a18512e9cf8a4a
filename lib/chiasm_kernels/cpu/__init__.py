"""The tuned CPU kernels. Activations are float32 between operations; the dtype applies to the inputs of matmuls."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chiasm_kernels.cpu import attention, elementwise, sampling
from chiasm_kernels.cpu.jit import HAS_BFLOAT16_DOT, HAS_INT8_DOT
from chiasm_kernels.cpu.linear import PanelLinear
from chiasm_kernels.cpu.memory import Arena, scratch
from chiasm_kernels.cpu.quantized import QuantizedLinear
from chiasm_kernels.quantized import QuantizedWeight, dequantize
from chiasm_kernels.reference import CacheShape, Kernels, LayerCache, Linear, Norm, PagedBatch, SamplingMetadata


class CpuKernels(Kernels):
    """Overrides the reference implementation with Numba kernels that run on torch's OpenMP thread pool."""

    def __init__(self, dtype: torch.dtype, quantization: str = "none") -> None:
        super().__init__(torch.device("cpu"), dtype, quantization)
        self.activation_dtype = torch.float32
        self._arena = Arena()

    def storage_dtype(self, checkpoint_dtype: torch.dtype) -> torch.dtype:
        """Keeps bfloat16 weights as they are, even at float32: the microkernel upcasts them exactly."""
        return checkpoint_dtype if checkpoint_dtype == torch.bfloat16 else self.dtype

    def linear(
        self,
        weight: Tensor | QuantizedWeight,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        activation: str = "",
    ) -> Linear:
        if self.quantization == "int8":
            weight = dequantize(weight, torch.float32) if isinstance(weight, QuantizedWeight) else weight
            return PanelLinear(self._arena, weight, bias, norm, activation, torch.int8, HAS_INT8_DOT)
        if isinstance(weight, QuantizedWeight):
            return QuantizedLinear(weight, bias, norm, activation)
        convert_inputs = self.dtype == torch.bfloat16 and HAS_BFLOAT16_DOT
        return PanelLinear(
            self._arena, weight, bias, norm, activation, self.storage_dtype(weight.dtype), convert_inputs
        )

    def cache_block_bytes(self, shape: CacheShape) -> int:
        items, pages = attention.page_format(shape, self.dtype)
        return shape.kv_heads * sum(map(math.prod, pages)) * items.itemsize

    def layer_cache(self, blocks: int, shape: CacheShape) -> LayerCache:
        return attention.CpuLayerCache.empty(blocks, shape, self.dtype)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        out = torch.empty(x.shape)
        elementwise.normalize_rows(
            out.view(-1, x.shape[-1]).numpy(), x.view(-1, x.shape[-1]).numpy(), norm.params.numpy(), norm.eps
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
        """Runs the layers in place on NumPy views, with buffers and attention arguments that are prepared once.

        Streaming the weights evicts the CPU's caches, which makes any Python between the kernels slow.
        """
        rows, step = hidden.numpy(), None
        for layer, cache in layers:
            if step is None:
                step = cache.step_arguments(cos, sin, batch)
                widths = layer.qkv.columns, layer.attention_out.inputs, layer.up.columns
                qkv, attended, inner = (torch.empty(len(rows), width).numpy() for width in widths)
                heads = qkv.reshape(len(rows), -1, head_dim)
            layer.qkv.matmul_into(qkv, rows, accumulate=False)
            cache.attend_into(attended, heads, step)
            layer.attention_out.matmul_into(rows, attended, accumulate=True)
            layer.up.matmul_into(inner, rows, accumulate=False)
            layer.down.matmul_into(rows, inner, accumulate=True)

    def full_attention(self, qkv: Tensor, lengths: list[int], cos: Tensor, sin: Tensor) -> Tensor:
        return attention.full_attention(qkv, lengths, cos, sin, self.dtype)

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        tokens = logits.numpy().argmax(axis=1)
        settings = (metadata.temperature, metadata.top_k, metadata.top_p, metadata.min_p, metadata.keys)
        probs = scratch("probs", np.float32, logits.shape[1])
        sampling.sample(tokens, logits.numpy(), *(column.numpy() for column in settings), probs)
        return torch.from_numpy(tokens)
