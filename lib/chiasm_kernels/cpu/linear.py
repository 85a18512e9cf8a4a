"""Linear layers for any number of rows, over weights that are packed once into panels.

A panel holds the weights of `PANEL_COLUMNS` outputs, in the order in which the microkernel reads them. A band is a
range of input rows that fits in the L2 cache. One call normalizes a band, converts it to the matmul's input type and
multiplies it by each panel. The epilogue (scale, bias, activation and residual) is applied to each block of results
while that is still in the L1 cache.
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
    INT8_GROUP_SIZE,
    INT8_ZERO_POINT,
    MICROKERNEL_ROWS,
    PANEL_COLUMNS,
    PANEL_GROUPS,
    PANEL_ROW_BYTES,
    matmul_panels,
)
from chiasm_kernels.cpu.openmp import claim_next, run_in_parallel
from chiasm_kernels.cpu.vector import (
    absolute,
    load,
    masked_load,
    masked_store,
    maximum,
    prefetch,
    reduce_max,
    reduce_sum,
    rint,
    splat,
    store,
)
from chiasm_kernels.reference import Linear, Norm, quantize

_BAND_BYTES = 16 * 1024 * LANES  # a band of input rows stays in the L2 cache while the panels stream past
_BAND_ROWS = 128
_MIN_ROWS_PER_THREAD = 64  # with fewer, a thread would spend longer reading all the weights than multiplying
_PREFETCH_BYTES = 2048


class PanelLinear(Linear):
    """A linear layer whose weights are packed into panels of `weight_dtype`.

    With `convert_inputs`, the inputs are converted to that dtype too; otherwise they stay float32. Sums are float32.
    """

    def __init__(
        self,
        arena: Arena,
        weight: Tensor,
        bias: Tensor | None,
        norm: Norm | None,
        activation: str,
        weight_dtype: torch.dtype,
        convert_inputs: bool,
    ) -> None:
        halves = 2 if activation == "swiglu" else 1  # the gate and the up projection
        self.inputs = weight.shape[1]
        self.columns = len(weight) // halves
        depth = round_up(self.inputs, LANES)
        biases = torch.zeros(len(weight)) if bias is None else bias.float()
        epilogue = torch.stack([torch.ones(len(weight)), biases], 1)  # each output's scale and bias
        if weight_dtype == torch.int8:
            weight, epilogue[:, 0] = quantize(weight)
        weight = in_panel_order(weight.to(weight_dtype), halves, depth)
        if weight_dtype == torch.int8:
            weight = weight.view(torch.uint8) ^ INT8_ZERO_POINT
        per_word = 4 // weight_dtype.itemsize
        panels = arena.zeros(
            (len(weight) // PANEL_COLUMNS, depth // per_word, PANEL_COLUMNS * per_word), as_stored(weight).dtype
        )
        torch.from_numpy(panels).view(torch.int32).copy_(weight.view(torch.int32).unflatten(0, (-1, PANEL_COLUMNS)).mT)

        input_dtype = panels.dtype if convert_inputs else np.dtype(np.float32)
        band_rows = min(max(_BAND_BYTES // (depth * input_dtype.itemsize), 32), _BAND_ROWS)
        band_rows -= band_rows % MICROKERNEL_ROWS
        self._arguments = (
            panels,
            in_panel_order(epilogue, halves, 2).T.contiguous().numpy(),
            norm.params.numpy() if norm else np.empty((0, 0), np.float32),
            norm.eps if norm else 0.0,
            ACTIVATIONS[activation],
            # The inputs are padded, so that their rows fall in different cache sets.
            scratch("inputs", input_dtype, band_rows, depth + 4 * LANES),
            scratch("scales", np.float32, band_rows, -(-depth // INT8_GROUP_SIZE) + 1),
            scratch("sums", np.float32, MICROKERNEL_ROWS, PANEL_GROUPS[-1] * PANEL_COLUMNS),
            scratch("row", np.float32, depth),
            scratch("work_counter", np.int64),
        )

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty(x.shape[0], self.columns)
        self.matmul_into(out.numpy(), x.numpy(), accumulate=False)
        return out

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        self.matmul_into(residual.numpy(), x.numpy(), accumulate=True)

    def matmul_into(self, out: Floats, x: Floats, accumulate: bool) -> None:
        """Writes the layer's result to `out`, [rows, columns], or with `accumulate` adds it to `out`."""
        _matmul(out, x, accumulate, *self._arguments)


def in_panel_order(rows: Tensor, halves: int, width: int) -> Tensor:
    """Orders a weight's rows by panel, padded to whole panels and to `width` columns.

    With two halves (SwiGLU), each panel gets one vector of gate outputs and the matching vector of up outputs.
    """
    per_panel = PANEL_COLUMNS // halves
    parts = rows.reshape(halves, -1, rows.shape[1])
    padding = (0, width - rows.shape[1], 0, -parts.shape[1] % per_panel)
    if any(padding):
        parts = functional.pad(parts, padding)
    return parts.reshape(halves, -1, per_panel, width).transpose(0, 1).flatten(0, 2).contiguous()


@threaded_kernel
def _matmul(*arguments: Any) -> None:
    """Resets the work counter, which is the last argument, and runs `_matmul_worker` on every thread."""
    arguments[-1][0] = 0
    run_in_parallel(_matmul_worker, arguments)


@helper
def _matmul_worker(
    thread: int,
    threads: int,
    out: Floats,
    x: Floats,
    accumulate: bool,
    panels: Stored,
    epilogue: Floats,
    norm: Floats,
    eps: float,
    activation: int,
    all_inputs: Stored,
    all_scales: Floats,
    all_sums: Floats,
    all_rows: Floats,
    work_counter: NDArray[np.int64],
) -> None:
    """Computes this thread's part of a linear layer.

    With many rows, each thread claims the next band as it becomes free, and multiplies it by all panels. With few, each
    thread takes all rows and a fixed share of the panels.
    """
    inputs, scales, sums = all_inputs[thread], all_scales[thread], all_sums[thread]
    splits_rows = len(x) >= _MIN_ROWS_PER_THREAD * threads
    first_panel = 0 if splits_rows else len(panels) * thread // threads
    end_panel = len(panels) if splits_rows else len(panels) * (thread + 1) // threads
    row_threads, row_blocks = threads if splits_rows else 1, -(-len(x) // MICROKERNEL_ROWS)
    bands = -(-len(x) // (len(inputs) * row_threads)) * row_threads
    panel_bytes = panels.shape[1] * PANEL_ROW_BYTES

    band = claim_next(work_counter) if splits_rows else 0
    while band < bands:
        first_row = row_blocks * band // bands * MICROKERNEL_ROWS
        rows = min(row_blocks * (band + 1) // bands * MICROKERNEL_ROWS, len(x)) - first_row
        for row in range(rows):
            source = x[first_row + row]
            if len(norm):
                normalize(all_rows[thread][: len(source)], source, norm, eps)
                source = all_rows[thread][: len(source)]
            _convert_row(inputs[row][: all_rows.shape[1]], scales[row], source)

        panel, passes = first_panel, max(1, -(-rows // MICROKERNEL_ROWS))
        while panel < end_panel:
            group = PANEL_GROUPS[-1]
            while group > 1 and (group * rows > MICROKERNEL_ROWS or panel + group > end_panel):
                group //= 2
            for row in range(0, rows, MICROKERNEL_ROWS):
                # The passes over one panel each prefetch a part of the next, so that memory is never idle.
                ahead = (
                    panel_bytes + panel_bytes * (row // MICROKERNEL_ROWS) // passes if passes > 1 else _PREFETCH_BYTES
                )
                block_sums, chosen = sums[: min(MICROKERNEL_ROWS, rows - row)], panels[panel : panel + group]
                # SwiGLU has one output column for every two of a panel.
                _prefetch_output(out, first_row + row, panel * PANEL_COLUMNS // (1 + (activation == SWIGLU)))
                matmul_panels(block_sums, inputs[row:], scales[row:], chosen, ahead, -(-PANEL_ROW_BYTES // passes))
                apply_epilogue(out[first_row + row :], block_sums, panel, group, epilogue, activation, accumulate)
            panel += group
        band = claim_next(work_counter) if splits_rows else band + 1


@helper
def _convert_row(out: Stored, scales: Floats, x: Floats) -> None:
    """Converts one input row to the dtype of `out`.

    For int8, each group of `INT8_GROUP_SIZE` inputs gets an entry in `scales`. The last entry is an offset that cancels
    what the weights' zero point adds to each sum.
    """
    if out.itemsize > 1:
        for i in range(0, len(out), LANES):
            store(out, (i,), masked_load(x, (i,)))
        return
    sums = splat(0)
    for start in range(0, len(out), INT8_GROUP_SIZE):
        largest, end = splat(1e-30), min(start + INT8_GROUP_SIZE, len(out))
        for i in range(start, end, LANES):
            largest = maximum(largest, absolute(masked_load(x, (i,))))
        scales[start // INT8_GROUP_SIZE] = scale = reduce_max(largest) / np.float32(127)
        inverse = splat(1) / scale
        for i in range(start, end, LANES):
            codes = rint(masked_load(x, (i,)) * inverse)
            store(out, (i,), codes)
            sums += codes * scale
    scales[-1] = -INT8_ZERO_POINT * reduce_sum(sums)


@helper
def _prefetch_output(out: Floats, first_row: int, column: int) -> None:
    for row in range(first_row, min(first_row + MICROKERNEL_ROWS, len(out))):
        prefetch(out, (row, column))
        prefetch(out, (row, column + LANES))


@helper
def apply_epilogue(
    out: Floats, sums: Floats, first: int, group: int, epilogue: Floats, activation: int, accumulate: bool
) -> None:
    """Applies scale, bias and activation to the `sums` of `group` panels from `first` on, and stores or adds them.

    `epilogue` is [2, outputs]: scales, then biases, in panel order.
    """
    width = PANEL_COLUMNS if activation == SWIGLU else LANES
    for i in range(0, group * PANEL_COLUMNS, width):
        column = first * PANEL_COLUMNS + i
        target = column // 2 if activation == SWIGLU else column
        scale, bias = load(epilogue, (0, column)), load(epilogue, (1, column))
        for row in range(len(sums)):
            value = load(sums, (row, i)) * scale + bias
            if activation == SWIGLU:
                up = load(sums, (row, i + LANES)) * load(epilogue, (0, column + LANES)) + load(
                    epilogue, (1, column + LANES)
                )
                value = times_sigmoid(value * up, value)
            elif activation != LINEAR:
                value = activate(value, activation)
            masked_store(out, (row, target), value + masked_load(out, (row, target)) if accumulate else value)
