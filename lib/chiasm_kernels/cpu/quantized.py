"""Linear layers whose weights stay quantized as AWQ or FP8. Each thread dequantizes one panel at a time into L2."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from chiasm_kernels.cpu.elementwise import ACTIVATIONS
from chiasm_kernels.cpu.jit import LANES, Floats, Stored, helper, threaded_kernel
from chiasm_kernels.cpu.linear import PanelLinear, apply_epilogue, in_panel_order
from chiasm_kernels.cpu.memory import scratch
from chiasm_kernels.cpu.microkernel import MICROKERNEL_ROWS, PANEL_COLUMNS, matmul_panels
from chiasm_kernels.cpu.openmp import run_in_parallel
from chiasm_kernels.cpu.vector import load, load_fp8, load_nibbles, store
from chiasm_kernels.quantized import QuantizedWeight
from chiasm_kernels.reference import Norm

_BAND_ROWS = 12 * MICROKERNEL_ROWS  # the input rows that share one dequantization of a panel


class QuantizedLinear(PanelLinear):
    """A linear layer whose panels hold 4-bit or FP8 codes. The matmul itself runs in float32."""

    def __init__(self, matrix: QuantizedWeight, bias: Tensor | None, norm: Norm | None, activation: str) -> None:
        halves = 2 if activation == "swiglu" else 1  # the gate and the up projection
        outputs, self.inputs = matrix.shape
        self.columns, self._norm = outputs // halves, norm

        def as_panels(rows: Tensor) -> Tensor:
            """Rearranges [outputs, width] to [panels, width, PANEL_COLUMNS]."""
            return in_panel_order(rows, halves, rows.shape[1]).view(-1, PANEL_COLUMNS, rows.shape[1]).mT

        codes = as_panels(matrix.unpacked_codes().view(torch.uint8))
        if matrix.bits == 4:  # a byte holds the same lane of both of the panel's vectors
            codes = codes[..., :LANES] | codes[..., LANES:] << 4
        epilogue = torch.stack([torch.ones(outputs), torch.zeros(outputs) if bias is None else bias.float()], 1)
        arrays = codes, as_panels(matrix.scales), as_panels(matrix.zeros), in_panel_order(epilogue, halves, 2).T
        self._quantized_arguments = (
            *(each.contiguous().numpy() for each in arrays),
            matrix.group_size,
            ACTIVATIONS[activation],
            scratch("panel", np.float32, 1, self.inputs, PANEL_COLUMNS),
            scratch("sums", np.float32, MICROKERNEL_ROWS, PANEL_COLUMNS),
        )

    def matmul_into(self, out: Floats, x: Floats, accumulate: bool) -> None:
        if self._norm:
            x = self._norm(torch.from_numpy(x)).numpy()
        _matmul(out, x, accumulate, *self._quantized_arguments)


@threaded_kernel
def _matmul(*arguments: Any) -> None:
    run_in_parallel(_matmul_worker, arguments)


@helper
def _matmul_worker(
    thread: int,
    threads: int,
    out: Floats,
    x: Floats,
    accumulate: bool,
    codes: Stored,
    scales: Floats,
    zeros: Stored,
    epilogue: Floats,
    group_size: int,
    activation: int,
    all_panels: Floats,
    all_sums: Floats,
) -> None:
    """Multiplies all rows by this thread's share of the panels."""
    dequantized, sums = all_panels[thread], all_sums[thread]
    for band in range(0, len(x), _BAND_ROWS):
        for panel in range(len(codes) * thread // threads, len(codes) * (thread + 1) // threads):
            _dequantize_panel(dequantized[0], codes[panel], scales[panel], zeros[panel], group_size)
            for row in range(band, min(band + _BAND_ROWS, len(x)), MICROKERNEL_ROWS):
                block_sums = sums[: min(MICROKERNEL_ROWS, len(x) - row)]
                matmul_panels(block_sums, x[row:], sums, dequantized, 0, 0)
                apply_epilogue(out[row:], block_sums, panel, 1, epilogue, activation, accumulate)


@helper
def _dequantize_panel(out: Floats, codes: Stored, scales: Floats, zeros: Stored, group_size: int) -> None:
    """Dequantizes one panel into `out`, [inputs, PANEL_COLUMNS]. 4-bit `codes` are LANES wide, FP8 twice that."""
    for group in range(len(scales)):
        left_scale, right_scale = load(scales, (group, 0)), load(scales, (group, LANES))
        left_zero, right_zero = load_nibbles(zeros, (group, 0), (0,)), load_nibbles(zeros, (group, LANES), (0,))
        for depth in range(group * group_size, min((group + 1) * group_size, len(codes))):
            if codes.shape[1] == LANES:
                left = load_nibbles(codes, (depth, 0), (0,)) - left_zero
                right = load_nibbles(codes, (depth, 0), (4,)) - right_zero
            else:
                left, right = load_fp8(codes, (depth, 0)), load_fp8(codes, (depth, LANES))
            store(out, (depth, 0), left * left_scale)
            store(out, (depth, LANES), right * right_scale)
