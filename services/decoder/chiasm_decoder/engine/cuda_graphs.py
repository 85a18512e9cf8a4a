"""Decoding steps on buffers that never move, padded to a few sizes, so that a CUDA graph can replay each."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from chiasm_decoder.model.language_model import LanguageModel, ModelInput
from chiasm_kernels.reference import PagedBatch

log = logging.getLogger(__name__)

_MOST_ROWS = 512
_SIZES = [1, 2, 4, *range(8, 64, 8), *range(64, _MOST_ROWS, 32)]


class CudaGraphRunner:
    """A row of padding is a sequence of one token, in a block that the scheduler does not know."""

    def __init__(self, model: LanguageModel, most_rows: int, context: int, block_size: int, spare_block: int) -> None:
        def full(value: int, *shape: int) -> Tensor:
            return torch.full((most_rows, *shape), value, dtype=torch.int32, device=model.kernels.device)

        most_rows = min(most_rows, _MOST_ROWS)
        self._model = model
        self._padding = (0, 0, 1, spare_block, spare_block * block_size)
        shapes = ((), (3,), (), (-(-context // block_size),), ())
        self._buffers = [full(value, *shape) for value, shape in zip(self._padding, shapes, strict=True)]
        self._counting = torch.arange(most_rows + 1, dtype=torch.int32, device=model.kernels.device)
        self._logits = torch.empty(most_rows, model.config.vocabulary, device=model.kernels.device)
        sizes = [*(size for size in _SIZES if size < most_rows), most_rows]
        self._replays: dict[int, Callable[[], None]] = {size: partial(self._forward, size) for size in sizes}

    def capture(self, beat: Callable[[], None]) -> None:
        """The largest first, so that the others fit in its memory. Without graphs the steps are still padded alike."""
        pool = None
        for size in reversed(self._replays):
            beat()
            self._forward(size)  # which compiles and checks its kernels
            if self._model.kernels.can_be_captured:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                    self._forward(size)
                pool, self._replays[size] = graph.pool(), graph.replay
        log.info("Captured %d CUDA graphs", len(self._replays) if pool else 0)

    def fits(self, step: ModelInput) -> bool:
        return not step.embeddings and len(step.token_ids) == len(step.sampled_rows) <= len(self._logits)

    def run(self, step: ModelInput) -> Tensor:
        """The logits are valid until the next call."""
        rows, paged = len(step.token_ids), step.paged
        size = min(each for each in self._replays if each >= rows)
        given = step.token_ids, step.positions, paged.context_lengths, paged.block_tables, paged.slots
        for buffer, values, padding in zip(self._buffers, given, self._padding, strict=True):
            buffer[tuple(map(slice, values.shape))] = values
            buffer[rows:size] = padding
        self._replays[size]()
        return self._logits[:rows]

    def _forward(self, size: int) -> None:
        token_ids, positions, lengths, tables, slots = (each[:size] for each in self._buffers)
        paged = PagedBatch(self._counting[: size + 1], lengths, tables, slots, singles=size, most_rows=1)
        step = ModelInput(token_ids, positions, [], paged, self._counting[:size])
        self._logits[:size] = self._model.forward(step, lambda: None)
