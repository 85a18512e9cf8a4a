"""Turns a step's chunks into the tensors that the model takes, on the host."""

from array import array
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chiasm_decoder.engine.scheduler import Chunk
from chiasm_decoder.model.language_model import ModelInput
from chiasm_kernels.reference import PagedBatch


def build_input(chunks: list[Chunk], block_size: int) -> ModelInput:
    tokens = array("i")
    embeddings, grid_positions = [], []
    tables = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), np.int32)
    for table, (sequence, start, end, _) in zip(tables, chunks, strict=True):
        table[: len(sequence.blocks)] = sequence.blocks
        if start < sequence.prompt_length:
            if own := sequence.request.prompt.positions:
                grid_positions.append((len(tokens), np.reshape(own[3 * start : 3 * end], (-1, 3))))
            for span in sequence.request.prompt.spans_within(start, end):
                dtype, data = sequence.request.embeddings[span.unit]
                rows = torch.frombuffer(data, dtype=getattr(torch, dtype)).view(span.end - span.start, -1)
                first = max(start, span.start)
                embeddings.append((len(tokens) + first - start, rows[first - span.start : end - span.start]))
        tokens += sequence.tokens[start:end]

    starts, ends, samples = np.array([chunk[1:] for chunk in chunks]).T
    cu_seqlens_q = np.concatenate([[0], np.cumsum(ends - starts)])
    owners = np.repeat(np.arange(len(chunks)), ends - starts)
    positions = np.arange(len(tokens)) + (starts - cu_seqlens_q[:-1])[owners]
    slots = tables[owners, positions // block_size] * block_size + positions % block_size
    shifts = np.array([chunk.sequence.request.prompt.position_shift for chunk in chunks])
    rotary_positions = np.repeat((positions + shifts[owners])[:, None], 3, axis=1)
    for first_row, places in grid_positions:
        rotary_positions[first_row : first_row + len(places)] = places

    singles = int(np.cumprod(ends - starts == 1).sum())

    def tensor(values: "NDArray[Any] | array[int]") -> Tensor:
        return torch.from_numpy(np.array(values, np.int32))

    return ModelInput(
        token_ids=tensor(tokens),
        positions=tensor(rotary_positions),
        embeddings=embeddings,
        paged=PagedBatch(
            tensor(cu_seqlens_q), tensor(ends), tensor(tables), tensor(slots), singles, int(max(ends - starts))
        ),
        sampled_rows=tensor(cu_seqlens_q[1:][samples > 0] - 1),
    )
