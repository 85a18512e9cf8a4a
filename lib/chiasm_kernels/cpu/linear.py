"""Matrix products over weights packed once into column panels, for any number of rows.

One call normalizes and narrows a band of rows, multiplies it, and applies bias, activation and residual to each
tile while that is in the L1 cache.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from chiasm_kernels.cpu.elementwise import ACTIVATIONS, LINEAR, SWIGLU, activate, normalize, times_sigmoid
from chiasm_kernels.cpu.jit import LANES, Floats, Stored, as_stored, helper, round_up, threaded_kernel
from chiasm_kernels.cpu.memory import Arena, scratch
from chiasm_kernels.cpu.microkernel import (
    BYTE_ZERO,
    PANEL_COLUMNS,
    PANEL_GROUPS,
    PANEL_ROW_BYTES,
    SCALE_DEPTH,
    TILE_ROWS,
    multiply_panels,
)
from chiasm_kernels.cpu.openmp import claim, on_every_thread
from chiasm_kernels.cpu.vector import (
    larger,
    load,
    load_within,
    magnitude,
    peak,
    prefetch,
    rounded,
    spread,
    store,
    store_within,
    total,
)
from chiasm_kernels.reference import Linear, Norm, quantize

_BAND_BYTES = 16 * 1024 * LANES  # a band of input rows stays in the L2 cache while the panels stream past
_BAND_ROWS = 128
_OWN_ROWS = 64  # with fewer for each thread, reading all the weights would take a thread longer than multiplying
_PREFETCH_BYTES = 2048


class PanelLinear(Linear):
    """Weights are kept as `stored`. Inputs are narrowed alike if `narrows`, and sums are float32."""

    def __init__(
        self,
        arena: Arena,
        weight: Tensor,
        bias: Tensor | None,
        norm: Norm | None,
        activation: str,
        stored: torch.dtype,
        narrows: bool,
    ) -> None:
        halves, self.inputs = 2 if activation == "swiglu" else 1, weight.shape[1]
        self.columns, depth = (
            len(weight) // halves,
            round_up(self.inputs, LANES),
        )
        finish = torch.stack([torch.ones(len(weight)), torch.zeros(len(weight)) if bias is None else bias.float()], 1)
        if stored == torch.int8:
            weight, finish[:, 0] = quantize(weight)
        weight = in_panel_order(weight.to(stored), halves, depth)
        if stored == torch.int8:
            weight = weight.view(torch.uint8) ^ BYTE_ZERO
        depths = 4 // stored.itemsize
        panels = arena.zeros(
            (len(weight) // PANEL_COLUMNS, depth // depths, PANEL_COLUMNS * depths), as_stored(weight).dtype
        )
        torch.from_numpy(panels).view(torch.int32).copy_(weight.view(torch.int32).unflatten(0, (-1, PANEL_COLUMNS)).mT)

        left = panels.dtype if narrows else np.dtype(np.float32)
        band_rows = min(max(_BAND_BYTES // (depth * left.itemsize), 32), _BAND_ROWS) // TILE_ROWS * TILE_ROWS
        self._arguments = (
            panels,
            in_panel_order(finish, halves, 2).T.contiguous().numpy(),
            norm.values.numpy() if norm else np.empty((0, 0), np.float32),
            norm.eps if norm else 0.0,
            ACTIVATIONS[activation],
            scratch("inputs", left, band_rows, depth + 4 * LANES),  # padded, so that rows fall in different cache sets
            scratch("scales", np.float32, band_rows, -(-depth // SCALE_DEPTH) + 1),
            scratch("sums", np.float32, TILE_ROWS, PANEL_GROUPS[-1] * PANEL_COLUMNS),
            scratch("row", np.float32, depth),
            scratch("turn", np.int64),
        )

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty(x.shape[0], self.columns)
        self.multiply(out.numpy(), x.numpy(), False)
        return out

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        self.multiply(residual.numpy(), x.numpy(), True)

    def multiply(self, out: Floats, x: Floats, accumulate: bool) -> None:
        _multiply(out, x, accumulate, *self._arguments)


def in_panel_order(rows: Tensor, halves: int, width: int) -> Tensor:
    """Padded to whole panels and to `width`. With two halves, a panel has a vector of each."""
    share, parts = PANEL_COLUMNS // halves, rows.reshape(halves, -1, rows.shape[1])
    if any(padding := (0, width - rows.shape[1], 0, -parts.shape[1] % share)):
        parts = functional.pad(parts, padding)
    return parts.reshape(halves, -1, share, width).transpose(0, 1).flatten(0, 2).contiguous()


@threaded_kernel
def _multiply(*arguments: Any) -> None:
    arguments[-1][0] = 0
    on_every_thread(_multiply_share, arguments)


@helper
def _multiply_share(
    thread: int,
    threads: int,
    out: Floats,
    x: Floats,
    accumulate: bool,
    panels: Stored,
    finish: Floats,
    norm: Floats,
    eps: float,
    activation: int,
    all_inputs: Stored,
    all_scales: Floats,
    all_sums: Floats,
    all_rows: Floats,
    turn: NDArray[np.int64],
) -> None:
    """With many rows, threads take bands as they come free. With few, each takes all rows and a share of the panels."""
    inputs, scales, sums = all_inputs[thread], all_scales[thread], all_sums[thread]
    by_bands = len(x) >= _OWN_ROWS * threads
    first_panel = 0 if by_bands else len(panels) * thread // threads
    end_panel = len(panels) if by_bands else len(panels) * (thread + 1) // threads
    sharers, tiles = threads if by_bands else 1, -(-len(x) // TILE_ROWS)
    bands = -(-len(x) // (len(inputs) * sharers)) * sharers
    panel_bytes = panels.shape[1] * PANEL_ROW_BYTES

    band = claim(turn) if by_bands else 0
    while band < bands:
        first_row = tiles * band // bands * TILE_ROWS
        rows = min(tiles * (band + 1) // bands * TILE_ROWS, len(x)) - first_row
        for row in range(rows):
            source = x[first_row + row]
            if len(norm):
                normalize(all_rows[thread][: len(source)], source, norm, eps)
                source = all_rows[thread][: len(source)]
            _narrow(inputs[row][: all_rows.shape[1]], scales[row], source)

        panel, passes = first_panel, max(1, -(-rows // TILE_ROWS))
        while panel < end_panel:
            group = PANEL_GROUPS[-1]
            while group > 1 and (group * rows > TILE_ROWS or panel + group > end_panel):
                group //= 2
            for row in range(0, rows, TILE_ROWS):
                # Several passes over a panel share the fetching of the next, so that memory is never idle.
                ahead = panel_bytes + panel_bytes * (row // TILE_ROWS) // passes if passes > 1 else _PREFETCH_BYTES
                tile, chosen = sums[: min(TILE_ROWS, rows - row)], panels[panel : panel + group]
                _prefetch_tile(out, first_row + row, panel * PANEL_COLUMNS // (1 + (activation == SWIGLU)))
                multiply_panels(tile, inputs[row:], scales[row:], chosen, ahead, -(-PANEL_ROW_BYTES // passes))
                finish_tile(out[first_row + row :], tile, panel, group, finish, activation, accumulate)
            panel += group
        band = claim(turn) if by_bands else band + 1


@helper
def _narrow(out: Stored, scales: Floats, x: Floats) -> None:
    """For int8, the last scale is what the weights' zero point adds to each sum, negated."""
    if out.itemsize > 1:
        for i in range(0, len(out), LANES):
            store(out, (i,), load_within(x, (i,)))
        return
    sums = spread(0)
    for start in range(0, len(out), SCALE_DEPTH):
        largest, end = spread(1e-30), min(start + SCALE_DEPTH, len(out))
        for i in range(start, end, LANES):
            largest = larger(largest, magnitude(load_within(x, (i,))))
        scales[start // SCALE_DEPTH] = scale = peak(largest) / np.float32(127)
        inverse = spread(1) / scale
        for i in range(start, end, LANES):
            codes = rounded(load_within(x, (i,)) * inverse)
            store(out, (i,), codes)
            sums += codes * scale
    scales[-1] = -BYTE_ZERO * total(sums)


@helper
def _prefetch_tile(out: Floats, first_row: int, column: int) -> None:
    for row in range(first_row, min(first_row + TILE_ROWS, len(out))):
        prefetch(out, (row, column))
        prefetch(out, (row, column + LANES))


@helper
def finish_tile(
    out: Floats, sums: Floats, first: int, group: int, finish: Floats, activation: int, accumulate: bool
) -> None:
    """`finish` has a row of scales and one of biases."""
    width = PANEL_COLUMNS if activation == SWIGLU else LANES
    for i in range(0, group * PANEL_COLUMNS, width):
        column = first * PANEL_COLUMNS + i
        target = column // 2 if activation == SWIGLU else column
        scale, bias = load(finish, (0, column)), load(finish, (1, column))
        for row in range(len(sums)):
            value = load(sums, (row, i)) * scale + bias
            if activation == SWIGLU:
                up = load(sums, (row, i + LANES)) * load(finish, (0, column + LANES)) + load(
                    finish, (1, column + LANES)
                )
                value = times_sigmoid(value * up, value)
            elif activation != LINEAR:
                value = activate(value, activation)
            store_within(out, (row, target), value + load_within(out, (row, target)) if accumulate else value)
