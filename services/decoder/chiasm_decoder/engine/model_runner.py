"""Takes a step from the host to one rank's device, and through its part of the model."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from chiasm.settings import DecoderOptions
from chiasm_decoder.engine.cuda_graphs import CudaGraphRunner
from chiasm_decoder.engine.kv_cache_size import KvCacheSize
from chiasm_decoder.model.language_model import LanguageModel, ModelInput
from chiasm_kernels.transfers import upload


class FutureTokens(NamedTuple):
    """Tokens of a step that only the device knows yet."""

    sampled: Tensor  # by the step before
    places: Tensor  # [count, 2]: a row of this step, and an index into `sampled`


class ModelRunner:
    def __init__(self, model: LanguageModel, options: DecoderOptions, budget: KvCacheSize, *, on_gpu: bool) -> None:
        self.kernels = model.kernels
        self.runs_ahead = on_gpu  # a step can be queued behind one that is still running
        self._model = model
        self._static = None
        model.make_cache(budget.blocks + 1, options.block_size)
        if on_gpu and not options.enforce_eager and not model.config.variant.is_deepseek:  # the host picks its experts
            self._static = CudaGraphRunner(
                model, options.max_num_seqs, budget.context, options.block_size, budget.blocks
            )

    def warm_up(self, beat: Callable[[], None]) -> None:
        if self._static:
            self._static.capture(beat)

    def forward(self, step: ModelInput, late: FutureTokens | None, between_layers: Callable[[], None]) -> Tensor:
        """The logits are valid until the next call."""
        step = step.converted(partial(upload, device=self.kernels.device))
        if late:
            rows, sources = upload(late.places, self.kernels.device).T
            step.token_ids[rows] = late.sampled[sources].int()
        if self.runs_ahead:
            self._model.shard.from_first(step.token_ids)
        if self._static and self._static.fits(step):
            between_layers()
            return self._static.run(step)
        return self._model.forward(step, between_layers)
