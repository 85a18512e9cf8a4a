"""Matrix products over weights packed once into column panels, for any number of rows."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from chiasm_kernels.cpu.jit import Floats, Stored, as_stored, helper, round_up, threaded_kernel
from chiasm_kernels.cpu.team import on_every_thread
from chiasm_kernels.cpu.tile import PANEL_COLUMNS, PANEL_GROUPS, TILE_ROWS, multiply_panels
from chiasm_kernels.plain import Linear

_BAND_FLOATS = 48 * 1024  # a band of input rows stays in the L2 cache while the panels stream past


class PanelLinear(Linear):
    """Sums in float32. A bfloat16 weight is widened in registers, which is exact and halves the bytes read."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._columns, depth = weight.shape
        self._padded_columns = round_up(self._columns, PANEL_COLUMNS)
        padding = self._padded_columns - self._columns
        if padding:
            weight = functional.pad(weight, (0, 0, 0, padding))
        halves = 2 if weight.dtype == torch.bfloat16 else 1
        panels = weight.reshape(-1, halves, PANEL_COLUMNS // halves, depth).permute(0, 3, 2, 1)
        self._panels = as_stored(panels.clone(memory_format=torch.contiguous_format).flatten(2))
        self._offsets = np.empty(0, np.float32) if bias is None else np.pad(bias.float().numpy(), (0, padding))

    def __call__(self, x: Tensor) -> Tensor:
        out = np.empty((x.shape[0], self._padded_columns), np.float32)
        _multiply(out, x.numpy(), self._panels, self._offsets, False)
        if self._padded_columns != self._columns:
            out = out[:, : self._columns].copy()
        return torch.from_numpy(out)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if self._padded_columns == self._columns:
            _multiply(residual.numpy(), x.numpy(), self._panels, self._offsets, True)
        else:
            super().add_to(residual, x)


@threaded_kernel
def _multiply(out: Floats, x: Floats, panels: Stored, bias: Floats, accumulate: bool) -> None:
    on_every_thread(_multiply_share, (out, x, panels, bias, accumulate))


@helper
def _multiply_share(
    thread: int, threads: int, out: Floats, x: Floats, panels: Stored, bias: Floats, accumulate: bool
) -> None:
    first_panel, end_panel = len(panels) * thread // threads, len(panels) * (thread + 1) // threads
    band_rows = max(4, _BAND_FLOATS // (x.shape[1] * TILE_ROWS)) * TILE_ROWS
    for band in range(0, len(x), band_rows):
        panel = first_panel
        while panel < end_panel:
            group = PANEL_GROUPS[-1]
            while group > 1 and (group * len(x) > TILE_ROWS or panel + group > end_panel):
                group //= 2
            column = panel * PANEL_COLUMNS
            for row in range(band, min(band + band_rows, len(x)), TILE_ROWS):
                tile = out[row : row + TILE_ROWS, column:]
                multiply_panels(tile, x[row:], panels[panel : panel + group], accumulate)
            panel += group
        if len(bias):
            columns = slice(first_panel * PANEL_COLUMNS, end_panel * PANEL_COLUMNS)
            for row in range(band, min(band + band_rows, len(x))):
                sums, offsets = out[row, columns], bias[columns]
                for i in range(len(sums)):
                    sums[i] += offsets[i]
