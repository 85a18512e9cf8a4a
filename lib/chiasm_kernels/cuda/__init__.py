"""The tuned GPU kernels: cuBLAS for dense matmuls, and Triton for attention, quantized weights and row-wise work."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from chiasm_kernels.cuda import attention, quantized, rows, selftest
from chiasm_kernels.quantized import QuantizedWeight
from chiasm_kernels.reference import CacheShape, Kernels, LayerCache, Norm, PagedBatch

log = logging.getLogger(__name__)


class TritonKernels(Kernels):
    """Overrides the reference implementation with Triton kernels, wherever `_passes` allows it."""

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        if self._passes(selftest.norm, x.shape[-1], len(norm.params)):
            return rows.normalize(x, norm)
        return super().normalize(x, norm)

    def activate(self, x: Tensor, activation: str) -> Tensor:
        if activation and self._passes(selftest.activation, activation):
            return rows.activate(x, activation)
        return super().activate(x, activation)

    def matmul(self, x: Tensor, weight: Tensor | QuantizedWeight, bias: Tensor | None) -> Tensor:
        if isinstance(weight, QuantizedWeight):
            outputs, inputs = weight.shape
            test_outputs = 64 + outputs % 64  # few, but with the same partial last block
            has_bias = bias is not None
            if self._passes(selftest.quantized_matmul, test_outputs, inputs, weight.group_size, weight.bits, has_bias):
                return quantized.matmul(x, weight, bias)
        return super().matmul(x, weight, bias)

    def layer_cache(self, blocks: int, shape: CacheShape) -> LayerCache:
        return attention.TritonLayerCache(*self._allocate_cache(blocks, shape))

    def full_attention(self, qkv: Tensor, lengths: list[int], cos: Tensor, sin: Tensor) -> Tensor:
        if self._passes(selftest.full_attention, *qkv.shape[2:], cos.shape[1]):
            return attention.full_attention(qkv, lengths, cos, sin)
        return super().full_attention(qkv, lengths, cos, sin)

    def gumbel_argmax(self, probs: Tensor, keys: Tensor) -> Tensor:
        if self._passes(selftest.gumbel_argmax, probs.shape[1]):
            return rows.gumbel_argmax(probs, keys)
        return super().gumbel_argmax(probs, keys)

    def _passes(self, test: Callable[..., Tensor], *sizes: object) -> bool:
        """Returns whether the kernel that `test` covers may run at these sizes. Only `CheckedKernels` tests it."""
        return True


class CheckedKernels(TritonKernels):
    """Self-tests each Triton kernel before its first use at each size, and falls back to PyTorch if it fails.

    The warm-up makes those first uses.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.supports_cuda_graphs = True
        self._results: dict[tuple[object, ...], bool] = {}

    def layer_cache(self, blocks: int, shape: CacheShape) -> LayerCache:
        def passes(heads: int, pairs: int) -> bool:
            has_passed = self._passes(selftest.paged_attention, shape, heads, pairs)
            if not has_passed:  # the reference implementation reads lengths on the host, which a graph cannot replay
                self.supports_cuda_graphs = False
            return has_passed

        return _CheckedCache(*self._allocate_cache(blocks, shape), passes)

    def _passes(self, test: Callable[..., Tensor], *sizes: object) -> bool:
        if (test, *sizes) not in self._results:
            self._results[test, *sizes] = False
            try:
                selftest.compare_with_reference(test, TritonKernels(self.device, self.dtype), *sizes)
                self._results[test, *sizes] = True
            except Exception as error:  # such as a missing C compiler, or too little shared memory
                log.warning(
                    "Triton kernel %s%s failed its self-test; falling back to PyTorch: %s", test.__name__, sizes, error
                )
        return self._results[test, *sizes]


class _CheckedCache(attention.TritonLayerCache):
    """A KV cache that uses Triton's paged attention only if that passes its self-test."""

    def __init__(self, keys: Tensor, values: Tensor, passes: Callable[[int, int], bool]) -> None:
        super().__init__(keys, values)
        self._passes = passes

    def attend(self, qkv: Tensor, cos: Tensor, sin: Tensor, batch: PagedBatch) -> Tensor:
        if self._passes(qkv.shape[1] - 2 * self._keys.shape[2], cos.shape[1]):
            return super().attend(qkv, cos, sin, batch)
        return LayerCache.attend(self, qkv, cos, sin, batch)
