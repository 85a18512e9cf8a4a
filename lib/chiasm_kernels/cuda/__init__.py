"""The tuned GPU path: cuBLAS for products, and Triton for all between them."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from chiasm_kernels.cuda import attention, quantized, rows, selftest
from chiasm_kernels.quantized import QuantizedWeight
from chiasm_kernels.reference import CacheShape, Kernels, LayerCache, Norm, PagedBatch

log = logging.getLogger(__name__)


class TritonKernels(Kernels):
    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        if self._trusts(selftest.norm, x.shape[-1], len(norm.values)):
            return rows.normalize(x, norm)
        return super().normalize(x, norm)

    def activate(self, x: Tensor, activation: str) -> Tensor:
        if activation and self._trusts(selftest.activation, activation):
            return rows.activate(x, activation)
        return super().activate(x, activation)

    def multiply(self, x: Tensor, weight: Tensor | QuantizedWeight, bias: Tensor | None) -> Tensor:
        if isinstance(weight, QuantizedWeight):
            outputs, inputs = weight.shape
            if self._trusts(selftest.packed_product, 64 + outputs % 64, inputs, *weight[3:], bias is not None):
                return quantized.multiply(x, weight, bias)
        return super().multiply(x, weight, bias)

    def layer_cache(self, blocks: int, shape: CacheShape) -> LayerCache:
        return attention.TritonLayerCache(*self._pages(blocks, shape))

    def full_attention(self, qkv: Tensor, lengths: list[int], cos: Tensor, sin: Tensor) -> Tensor:
        if self._trusts(selftest.full_attention, *qkv.shape[2:], cos.shape[1]):
            return attention.full_attention(qkv, lengths, cos, sin)
        return super().full_attention(qkv, lengths, cos, sin)

    def race(self, weights: Tensor, keys: Tensor) -> Tensor:
        return (
            rows.race(weights, keys) if self._trusts(selftest.race, weights.shape[1]) else super().race(weights, keys)
        )

    def _trusts(self, trial: Callable[..., Tensor], *sizes: object) -> bool:
        return True


class CheckedKernels(TritonKernels):
    """Compares each kernel with its plain twin before its first use at each size, which the warm-up makes."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.can_be_captured = True
        self._verdicts: dict[tuple[object, ...], bool] = {}

    def layer_cache(self, blocks: int, shape: CacheShape) -> LayerCache:
        def trusts(heads: int, pairs: int) -> bool:
            is_sound = self._trusts(selftest.paged_attention, shape, heads, pairs)
            self.can_be_captured &= is_sound  # the twin reads lengths on the host
            return is_sound

        return _CheckedCache(*self._pages(blocks, shape), trusts)

    def _trusts(self, trial: Callable[..., Tensor], *sizes: object) -> bool:
        if (trial, *sizes) not in self._verdicts:
            self._verdicts[trial, *sizes] = False
            try:
                selftest.require_agreement(trial, TritonKernels(self.device, self.dtype), *sizes)
                self._verdicts[trial, *sizes] = True
            except Exception as error:  # such as a missing C compiler, or too little shared memory
                log.warning("The kernel %s%s gives way to its slower plain twin: %s", trial.__name__, sizes, error)
        return self._verdicts[trial, *sizes]


class _CheckedCache(attention.TritonLayerCache):
    def __init__(self, keys: Tensor, values: Tensor, trusts: Callable[[int, int], bool]) -> None:
        super().__init__(keys, values)
        self._trusts = trusts

    def attend(self, qkv: Tensor, cos: Tensor, sin: Tensor, batch: PagedBatch) -> Tensor:
        if self._trusts(qkv.shape[1] - 2 * self._keys.shape[2], cos.shape[1]):
            return super().attend(qkv, cos, sin, batch)
        return LayerCache.attend(self, qkv, cos, sin, batch)
