"""The tensor operations that encoder and decoder share.

`plain.Kernels` defines each one in ordinary torch, for any device. `cpu.CpuKernels` overrides them with
vector code and `cuda.TritonKernels` with Triton, and both are tested against the plain twins. `select.select_kernels`
chooses at run time.
"""
