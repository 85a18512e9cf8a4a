"""Tensor operations that the encoder and the decoder share.

`reference.Kernels` implements every operation in plain PyTorch, for any device. `cpu.CpuKernels` overrides them with
Numba vector code and `cuda.TritonKernels` with Triton; both are tested against the reference implementation.
`select.select_kernels` chooses among the three at run time.
"""
