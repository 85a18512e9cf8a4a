"""The tuned CPU path. Activations are always float32; the dtype sets how weights and the cache are kept."""

import math

import numpy as np
import torch
from torch import Tensor

from chiasm_kernels.cpu import attention, elementwise, sampling
from chiasm_kernels.cpu.jit import HAS_BFLOAT16_PRODUCTS
from chiasm_kernels.cpu.linear import PanelLinear
from chiasm_kernels.plain import CacheShape, Draws, Kernels, LayerCache, Linear


class CpuKernels(Kernels):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.activation_dtype = torch.float32

    def storage_dtype(self, published: torch.dtype) -> torch.dtype:
        return published if published == torch.bfloat16 else self.dtype

    def linear(self, weight: Tensor, bias: Tensor | None = None, *, many_rows: bool = False) -> Linear:
        if many_rows and self.dtype == torch.bfloat16 and HAS_BFLOAT16_PRODUCTS:
            return super().linear(weight, bias)  # oneDNN, on the processor's bfloat16 instructions
        return PanelLinear(weight.to(self.storage_dtype(weight.dtype)), bias)

    def cache_block_bytes(self, shape: CacheShape) -> int:
        return shape.kv_heads * sum(map(math.prod, attention.page_shapes(shape))) * self.dtype.itemsize

    def layer_cache(self, blocks: int, shape: CacheShape) -> LayerCache:
        return attention.TiledLayerCache(blocks, shape, self.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows = x.numpy()
        out = np.empty_like(rows)
        elementwise.rms_norm(out, rows, weight.numpy(), eps)
        return torch.from_numpy(out)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        rows = gate_up.numpy()
        out = np.empty((len(rows), rows.shape[1] // 2), np.float32)
        elementwise.swiglu(out, rows)
        return torch.from_numpy(out)

    def gelu_tanh(self, x: Tensor) -> Tensor:
        elementwise.gelu_tanh(x.numpy())
        return x

    def full_attention(self, qkv: Tensor, lengths: list[int], cos: Tensor, sin: Tensor) -> Tensor:
        return attention.full_attention(qkv, lengths, cos, sin)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        tokens = logits.numpy().argmax(axis=1)
        settings = (draws.temperature, draws.top_k, draws.top_p, draws.min_p, draws.keys)
        sampling.draw(tokens, logits.numpy(), *(column.numpy() for column in settings))
        return torch.from_numpy(tokens)
