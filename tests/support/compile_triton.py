"""Compiles the kernels that the self-tests launch, with no GPU, and prints each one's shared memory as JSON.

Usage: python -m tests.support.compile_triton COMPUTE_CAPABILITY (such as 80)
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from chiasm_kernels.cuda import TritonKernels, selftest
from chiasm_kernels.reference import ACTIVATIONS, CacheShape

REAL_SIZES = [
    (selftest.norm, 4096, 1),
    (selftest.norm, 1024, 2),
    *((selftest.activation, name) for name in ACTIVATIONS if name),
    (selftest.quantized_matmul, 64, 4096, 128, 4, True),
    (selftest.quantized_matmul, 64, 4096, 4096, 8, False),
    (selftest.paged_attention, CacheShape(16, 8, 128), 32, 64),
    (selftest.paged_attention, CacheShape(16, 1, 576, is_latent=True), 16, 32),
    (selftest.full_attention, 16, 64, 0),
    (selftest.full_attention, 16, 80, 40),
    (selftest.gumbel_argmax, 92553),
]


class AbsentGpu:
    """A Triton driver that names a compilation target and has no device."""

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentGpu())
    run, shared_bytes = triton.JITFunction.run, {}

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        assert kernel.asm["cubin"]
        shared_bytes[kernel.name] = max(kernel.metadata.shared, shared_bytes.get(kernel.name, 0))

    triton.JITFunction.run = compile_only
    for test, *sizes in REAL_SIZES:
        test(TritonKernels(torch.device("cpu"), torch.bfloat16), *sizes)
    print(json.dumps(shared_bytes))
