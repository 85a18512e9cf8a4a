"""The step loop. It has a thread of its own, and never waits for gRPC, Jinja or a prompt's tokenizing."""

import asyncio
import logging
import queue
import time
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import NamedTuple, Protocol

import torch

from chiasm.cores import CoreShare
from chiasm.pulse import Pulse
from chiasm_decoder.batch import build_input
from chiasm_decoder.choice import Progress, Writer
from chiasm_decoder.constraints import Allowed
from chiasm_decoder.model.language_model import LanguageModel
from chiasm_decoder.sampler import Sampled, sample
from chiasm_decoder.scheduler import Chunk, Scheduler, Step
from chiasm_decoder.sequence import Embedding, Options, Prompt, Request, Sequence, Unit

log = logging.getLogger(__name__)

# What prompts may add to a step while other streams are decoding, and so to the pause between their tokens.
_PREFILL_SECONDS = 0.045
_MIN_PREFILL_TOKENS = 12


class Listener(Protocol):
    """A request's other half. It is called on the event loop."""

    def fetch(self, units: list[Unit]) -> None: ...

    def prefilled(self, tokens: int, started_ns: int, ended_ns: int) -> None: ...

    def receive(self, choice: int, sampled: Sampled, progress: Progress, cached_tokens: int) -> None: ...

    def fail(self, error: Exception) -> None: ...


class _Entry(NamedTuple):
    listener: Listener
    choices: list[Writer]
    sequences: list[Sequence]


class Engine:
    """`run` is the thread's body. The other public methods are for the event loop, and act between steps."""

    def __init__(self, model: LanguageModel, scheduler: Scheduler, block_size: int, pulse: Pulse) -> None:
        self.scheduler = scheduler
        self.pulse = pulse
        self.generated_tokens = 0
        self._model = model
        self._block_size = block_size
        self._loop = asyncio.get_running_loop()
        self._cores = CoreShare.join(torch.set_num_threads)
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._events: list[Callable[[], None]] = []
        self._requests: dict[Request, _Entry] = {}
        self._prefill_budget = _MIN_PREFILL_TOKENS
        self._is_stopping = False

    def add(self, request: Request, choices: list[Writer], listener: Listener) -> None:
        self._commands.put(
            lambda: self._requests.update({request: _Entry(listener, choices, self.scheduler.add(request))})
        )

    def supply(self, request: Request, unit: Unit, embedding: Embedding) -> None:
        self._commands.put(lambda: request.embeddings.update({unit: embedding}))

    def remove(self, request: Request) -> None:
        """Must be the last call for every request that was added."""
        self._commands.put(lambda: self.scheduler.remove(*self._requests.pop(request).sequences))

    def stop(self) -> None:
        self._commands.put(partial(setattr, self, "_is_stopping", True))

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run every kernel once. Call it on the thread that will `run`, before the scheduler gives out blocks."""
        sequence = Sequence(Request(Prompt([0]), Options(max_tokens=1, top_logprobs=1)), 0, self._block_size)
        sequence.blocks = [0]
        with self.pulse.working():
            self._compute([Chunk(sequence, 0, 1, samples=True)], {})

    @torch.inference_mode()
    def run(self) -> None:
        while not self._is_stopping:
            self._commands.get()()
            with self._cores.working(), self.pulse.working():
                while not self._is_stopping and self._take_step():
                    pass

    def _take_step(self) -> bool:
        while not self._commands.empty():
            self._commands.get()()
        step = self.scheduler.schedule(self._prefill_budget)
        for request, units in step.wanted.items():
            self._events.append(partial(self._requests[request].listener.fetch, units))
        self._hand_over()
        if not step.chunks:
            return False
        started, started_ns = time.perf_counter(), time.time_ns()
        results = self._try_together(step)
        if results is None:
            results = self._try_apart(step)
        self._pace(step, time.perf_counter() - started)
        for sequence, start, end, _ in step.chunks if step.prefill_tokens else ():
            if start < sequence.prompt_length:
                listener = self._requests[sequence.request].listener
                self._events.append(partial(listener.prefilled, end - start, started_ns, time.time_ns()))
        for sequence, sampled in results:
            self._advance(sequence, sampled)
        return True

    def _try_together(self, step: Step) -> list[tuple[Sequence, Sampled]] | None:
        try:
            return self._compute(step.chunks, self._masks(step.chunks))
        except Exception as error:
            log.warning("A step failed with %s, and is tried a request at a time", type(error).__name__)
            return None

    def _try_apart(self, step: Step) -> list[tuple[Sequence, Sampled]]:
        """In the step's order, because a chunk may read blocks that an earlier one writes."""
        results = []
        for request, own in groupby(step.chunks, lambda chunk: chunk.sequence.request):
            chunks = list(own)
            try:
                results += self._compute(chunks, self._masks(chunks))
            except Exception as error:
                self._fail(request, error)
                self.scheduler.discard_cache()
                return []
        return results

    def _masks(self, chunks: list[Chunk]) -> dict[int, Allowed]:
        sampling = (chunk.sequence for chunk in chunks if chunk.samples)
        masks = (self._requests[sequence.request].choices[sequence.choice].allowed for sequence in sampling)
        return {row: mask for row, mask in enumerate(masks) if mask is not None}

    def _compute(self, chunks: list[Chunk], masks: dict[int, Allowed]) -> list[tuple[Sequence, Sampled]]:
        kernels = self._model.kernels
        logits = self._model.forward(build_input(chunks, self._block_size, kernels.device), self._between_layers)
        sampling = [chunk.sequence for chunk in chunks if chunk.samples]
        return list(zip(sampling, sample(kernels, logits, sampling, masks), strict=True)) if sampling else []

    def _between_layers(self) -> None:
        self.pulse.beat()
        self._cores.rebalance()

    def _pace(self, step: Step, seconds: float) -> None:
        # A smaller step is bound by reading the weights, and says nothing of the cost of one more token.
        if step.tokens >= _MIN_PREFILL_TOKENS:
            self._prefill_budget = max(_MIN_PREFILL_TOKENS, int(step.tokens * _PREFILL_SECONDS / seconds))

    def _advance(self, sequence: Sequence, sampled: Sampled) -> None:
        sequence.tokens.append(sampled.token_id)
        self.generated_tokens += 1
        listener, choices, _ = self._requests[sequence.request]
        try:
            progress = choices[sequence.choice].add(sampled.token_id)
        except Exception as error:  # such as a grammar that has run into a limit
            self._fail(sequence.request, error)
            return
        self._events.append(partial(listener.receive, sequence.choice, sampled, progress, sequence.cached_tokens))
        if progress.finish_reason:
            self.scheduler.remove(sequence)

    def _fail(self, request: Request, error: Exception) -> None:
        self._events.append(partial(self._requests[request].listener.fail, error))
        self.scheduler.remove(*self._requests[request].sequences)

    def _hand_over(self) -> None:
        events, self._events = self._events, []
        if events:
            self._loop.call_soon_threadsafe(lambda: [event() for event in events])
