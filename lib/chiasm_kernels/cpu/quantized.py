"""Products with weights that stay as AWQ or FP8 codes. A thread unpacks one panel at a time into its L2 cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from chiasm_kernels.cpu.elementwise import ACTIVATIONS
from chiasm_kernels.cpu.jit import LANES, Floats, Stored, helper, threaded_kernel
from chiasm_kernels.cpu.linear import PanelLinear, finish_tile, in_panel_order
from chiasm_kernels.cpu.memory import scratch
from chiasm_kernels.cpu.microkernel import PANEL_COLUMNS, TILE_ROWS, multiply_panels
from chiasm_kernels.cpu.openmp import on_every_thread
from chiasm_kernels.cpu.vector import load, load_fp8, load_nibbles, store
from chiasm_kernels.quantized import QuantizedWeight
from chiasm_kernels.reference import Norm

_BAND_ROWS = 12 * TILE_ROWS  # that share one unpacking


class PackedLinear(PanelLinear):
    def __init__(self, matrix: QuantizedWeight, bias: Tensor | None, norm: Norm | None, activation: str) -> None:
        halves, (outputs, self.inputs) = 2 if activation == "swiglu" else 1, matrix.shape
        self.columns, self._norm = outputs // halves, norm

        def as_panels(rows: Tensor) -> Tensor:
            """[panels, its columns, PANEL_COLUMNS]"""
            return in_panel_order(rows, halves, rows.shape[1]).view(-1, PANEL_COLUMNS, rows.shape[1]).mT

        codes = as_panels(matrix.numbers().view(torch.uint8))
        if matrix.bits == 4:  # a byte holds a lane of each of the panel's two vectors
            codes = codes[..., :LANES] | codes[..., LANES:] << 4
        finish = torch.stack([torch.ones(outputs), torch.zeros(outputs) if bias is None else bias.float()], 1)
        arrays = codes, as_panels(matrix.scales), as_panels(matrix.zeros), in_panel_order(finish, halves, 2).T
        self._packed = (
            *(each.contiguous().numpy() for each in arrays),
            matrix.run,
            ACTIVATIONS[activation],
            scratch("panel", np.float32, 1, self.inputs, PANEL_COLUMNS),
            scratch("sums", np.float32, TILE_ROWS, PANEL_COLUMNS),
        )

    def multiply(self, out: Floats, x: Floats, accumulate: bool) -> None:
        _multiply(out, self._norm(torch.from_numpy(x)).numpy() if self._norm else x, accumulate, *self._packed)


@threaded_kernel
def _multiply(*arguments: Any) -> None:
    on_every_thread(_multiply_share, arguments)


@helper
def _multiply_share(
    thread: int,
    threads: int,
    out: Floats,
    x: Floats,
    accumulate: bool,
    codes: Stored,
    scales: Floats,
    zeros: Stored,
    finish: Floats,
    run: int,
    activation: int,
    all_panels: Floats,
    all_sums: Floats,
) -> None:
    unpacked, sums = all_panels[thread], all_sums[thread]
    for band in range(0, len(x), _BAND_ROWS):
        for panel in range(len(codes) * thread // threads, len(codes) * (thread + 1) // threads):
            _unpack(unpacked[0], codes[panel], scales[panel], zeros[panel], run)
            for row in range(band, min(band + _BAND_ROWS, len(x)), TILE_ROWS):
                tile = sums[: min(TILE_ROWS, len(x) - row)]
                multiply_panels(tile, x[row:], sums, unpacked, 0, 0)
                finish_tile(out[row:], tile, panel, 1, finish, activation, accumulate)


@helper
def _unpack(out: Floats, codes: Stored, scales: Floats, zeros: Stored, run: int) -> None:
    for number in range(len(scales)):
        left_scale, right_scale = load(scales, (number, 0)), load(scales, (number, LANES))
        left_zero, right_zero = load_nibbles(zeros, (number, 0), (0,)), load_nibbles(zeros, (number, LANES), (0,))
        for depth in range(number * run, min((number + 1) * run, len(codes))):
            if codes.shape[1] == LANES:
                left = load_nibbles(codes, (depth, 0), (0,)) - left_zero
                right = load_nibbles(codes, (depth, 0), (4,)) - right_zero
            else:
                left, right = load_fp8(codes, (depth, 0)), load_fp8(codes, (depth, LANES))
            store(out, (depth, 0), left * left_scale)
            store(out, (depth, LANES), right * right_scale)
