"""One form in memory for every quantized matrix, whatever form it was published in."""

from typing import NamedTuple

import torch
from torch import Tensor


class QuantizedWeight(NamedTuple):
    """The matrix (codes - zeros) * scales. Each run of columns in a row has one scale and one zero."""

    codes: Tensor  # uint8: an FP8 (e4m3) number each, or two 4-bit integers with the earlier column in the low half
    scales: Tensor  # float32 [rows, runs]
    zeros: Tensor  # uint8 [rows, runs]; 0 for FP8
    run: int  # columns; the last run may be cut short
    bits: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * 8 // self.bits

    def moved(self, device: torch.device) -> "QuantizedWeight":
        codes, scales, zeros = (each.to(device, copy=True).contiguous() for each in self[:3])
        return QuantizedWeight(codes, scales, zeros, self.run, self.bits)

    def numbers(self) -> Tensor:
        """The codes, one for each column."""
        if self.bits == 8:
            return self.codes.view(torch.float8_e4m3fn)
        return torch.stack([self.codes & 15, self.codes >> 4], dim=2).flatten(1)


def widened(matrix: Tensor | QuantizedWeight, dtype: torch.dtype) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix.to(dtype)
    runs = torch.arange(matrix.shape[1], device=matrix.codes.device) // matrix.run
    return ((matrix.numbers().float() - matrix.zeros[:, runs]) * matrix.scales[:, runs]).to(dtype)


def one_below_another(matrices: list[Tensor | QuantizedWeight]) -> Tensor | QuantizedWeight:
    """Parts that are not packed alike are widened."""
    if len(matrices) == 1:
        return matrices[0]
    packed = [each for each in matrices if isinstance(each, QuantizedWeight)]
    if len(packed) < len(matrices) or len({each[3:] for each in packed}) > 1:
        return torch.cat([each if isinstance(each, Tensor) else widened(each, torch.float32) for each in matrices])
    codes, scales, zeros = (torch.cat(parts) for parts in zip(*(each[:3] for each in packed), strict=True))
    return QuantizedWeight(codes, scales, zeros, packed[0].run, packed[0].bits)
