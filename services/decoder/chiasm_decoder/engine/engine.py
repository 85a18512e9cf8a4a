"""The step loop. It has a thread of its own, and never waits for gRPC, Jinja or a prompt's tokenizing.

On a GPU the loop runs one step ahead. It queues a step's layers, with the last tokens taken from the device, before it
reads those tokens itself. So text, grammars and scheduling are worked out while the device is busy.
"""

import asyncio
import logging
import queue
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from chiasm.system.cpu_share import CoreShare
from chiasm.system.watchdog import Watchdog
from chiasm_decoder.engine.input_builder import build_input
from chiasm_decoder.engine.interfaces import Progress, TokenMask, Writer
from chiasm_decoder.engine.model_runner import FutureTokens, ModelRunner
from chiasm_decoder.engine.sampler import PendingSample, Sampled
from chiasm_decoder.engine.scheduler import Chunk, Scheduler, Step
from chiasm_decoder.engine.sequence import Sequence
from chiasm_decoder.request import Embedding, Prompt, Request, SamplingParams, Unit
from chiasm_kernels.transfers import require_working

log = logging.getLogger(__name__)

# What prompts may add to a step while other streams are decoding, and so to the pause between their tokens.
_PREFILL_SECONDS = 0.045
_MIN_PREFILL_TOKENS = 12
# A grammar's masks are computed in another process while the layers run. A step then waits this long for late ones.
_MASK_SECONDS = 0.005
_COMMAND_SECONDS = 0.01  # between two steps, so that a burst of arrivals or cancellations pauses no stream


class Listener(Protocol):
    """A request's other half. It is called on the event loop."""

    def fetch(self, units: list[Unit]) -> None: ...

    def prefilled(self, tokens: int, started_ns: int, ended_ns: int) -> None: ...

    def receive(self, choice: int, sampled: Sampled, progress: Progress, cached_tokens: int) -> None: ...

    def fail(self, error: Exception) -> None: ...


class _Entry(NamedTuple):
    listener: Listener
    choices: Mapping[int, Writer]
    sequences: dict[int, Sequence]  # by choice


class _Flight(NamedTuple):
    """A step whose tokens have not been read."""

    step: Step
    started_ns: int
    sampling: PendingSample | None


class Engine:
    """`run` is the thread's body. The other public methods are for the event loop, and act between steps."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler, block_size: int, watchdog: Watchdog) -> None:
        self.scheduler = scheduler
        self.watchdog = watchdog
        self.generated_tokens = 0
        self._runner = runner
        self._block_size = block_size
        self._loop = asyncio.get_running_loop()
        self._cores = CoreShare.join(torch.set_num_threads)
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._settled: queue.SimpleQueue[tuple[Request, Mapping[int, Progress]]] = queue.SimpleQueue()
        self._unsettled: set[Sequence] = set()  # their grammar has yet to see their last token
        self._events: list[Callable[[], None]] = []
        self._requests: dict[Request, _Entry] = {}
        self._prefill_budget = _MIN_PREFILL_TOKENS
        self._is_stopping = False
        self._flight: _Flight | None = None
        self._landed_ns = 0

    def add(self, request: Request, choices: Mapping[int, Writer], listener: Listener) -> None:
        def add() -> None:
            sequences = {sequence.choice: sequence for sequence in self.scheduler.add(request)}
            self._requests[request] = _Entry(listener, choices, sequences)

        self._commands.put(add)

    def supply(self, request: Request, unit: Unit, embedding: Embedding) -> None:
        self._commands.put(partial(self.scheduler.supply, request, unit, embedding))

    def resume(self, request: Request, settled: Mapping[int, Progress]) -> None:
        """Gives the final progress of choices whose last token needed the grammar. A step may be waiting for it."""
        self._settled.put((request, settled))
        self._commands.put(self._take_settled)

    def remove(self, request: Request) -> None:
        """Must be called for every request that was added, and may be at any time. Later calls for it do nothing."""

        def remove() -> None:
            if entry := self._requests.pop(request, None):
                self.scheduler.remove(*entry.sequences.values())
                self._unsettled.difference_update(entry.sequences.values())

        self._commands.put(remove)

    def stop(self) -> None:
        self._commands.put(partial(setattr, self, "_is_stopping", True))

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run every kernel once. Call it on the thread that will `run`, before the scheduler gives out blocks."""
        sequence = Sequence(Request(Prompt([0]), SamplingParams(max_tokens=1, top_logprobs=1)), 0, self._block_size)
        sequence.blocks = [0]
        with self.watchdog.working():
            self._runner.warm_up(self._between_layers)
            logits = self._forward([Chunk(sequence, 0, 1, samples=True)])
            PendingSample(self._runner.kernels, logits, [sequence], {}).wait()

    @torch.inference_mode()
    def run(self) -> None:
        while not self._is_stopping:
            self._commands.get()()
            with self._cores.working(), self.watchdog.working():
                while not self._is_stopping and self._take_step():
                    pass

    def _take_step(self) -> bool:
        deadline = time.monotonic() + _COMMAND_SECONDS
        while not self._commands.empty() and time.monotonic() < deadline:
            self._commands.get()()
        step = self.scheduler.schedule(self._prefill_budget)
        for request, units in step.wanted.items():
            self._events.append(partial(self._requests[request].listener.fetch, units))
        self._hand_over()
        if not step.chunks:
            return self._land()
        started_ns = time.time_ns()
        if not self._try_together(step, started_ns):
            self._try_apart(step, started_ns)
        elif not self._runner.runs_ahead:
            self._land()
        return True

    def _try_together(self, step: Step, started_ns: int) -> bool:
        try:
            self._launch(step, started_ns)
        except Exception as error:
            require_working(self._runner.kernels.device)
            log.warning("A step failed with %s, and is tried a request at a time", type(error).__name__)
            return False
        return True

    def _try_apart(self, step: Step, started_ns: int) -> None:
        """In the step's order, because a chunk may read blocks that an earlier one writes."""
        self._land()
        for request, own in groupby(step.chunks, lambda chunk: chunk.sequence.request):
            chunks = list(own)
            if not all(chunk.sequence in self.scheduler for chunk in chunks):  # one has ended since it was scheduled
                self.scheduler.discard_cache()
                return
            try:
                self._launch(Step(chunks, prefill_tokens=step.prefill_tokens), started_ns)
            except Exception as error:
                self._fail(request, error)
                self.scheduler.discard_cache()
                return
            self._land()

    def _launch(self, step: Step, started_ns: int) -> None:
        logits = self._forward(step.chunks)
        self._land()  # penalties and grammars need the last tokens
        late = self._await_masks(_sampling(step.chunks))
        if late:
            logits = logits[[row for row, each in enumerate(_sampling(step.chunks)) if each not in late]]
            chunks = [chunk._replace(samples=False) if chunk.sequence in late else chunk for chunk in step.chunks]
            step = replace(step, chunks=chunks)
        sequences = _sampling(step.chunks)
        sampling = PendingSample(self._runner.kernels, logits, sequences, self._masks(sequences)) if sequences else None
        self._flight = _Flight(step, started_ns, sampling)
        for sequence in late:
            self.scheduler.hold(sequence)
        for sequence in sequences:
            sequence.tokens.append(0)
            sequence.awaits_token = True

    def _await_masks(self, sequences: list[Sequence]) -> set[Sequence]:
        """Returns the sequences whose masks have not come in time. The step goes on without them."""
        deadline = time.monotonic() + _MASK_SECONDS
        self._take_settled()
        while self._unsettled and not self._unsettled.isdisjoint(sequences):
            try:
                self._settle(*self._settled.get(timeout=max(0, deadline - time.monotonic())))
            except queue.Empty:
                return self._unsettled.intersection(sequences)
        return set()

    def _take_settled(self) -> None:
        while not self._settled.empty():
            self._settle(*self._settled.get())

    def _settle(self, request: Request, settled: Mapping[int, Progress]) -> None:
        for choice, progress in settled.items() if request in self._requests else ():
            sequence = self._requests[request].sequences[choice]
            sequence.is_held = False
            self._unsettled.discard(sequence)
            if progress.finish_reason:
                self.scheduler.remove(sequence)

    def _forward(self, chunks: list[Chunk]) -> Tensor:
        step, late = build_input(chunks, self._block_size), None
        if self._flight and self._flight.sampling:
            sources = {sequence: index for index, sequence in enumerate(_sampling(self._flight.step.chunks))}
            rows = zip(step.sampled_rows.tolist(), _sampling(chunks), strict=True)
            if places := [(row, sources[sequence]) for row, sequence in rows if sequence.awaits_token]:
                late = FutureTokens(self._flight.sampling.tokens, torch.tensor(places))
        return self._runner.forward(step, late, self._between_layers)

    def _land(self) -> bool:
        """Reads the tokens of the step in flight, if there is one. Those of sequences that have ended are dropped."""
        if not self._flight:
            return False
        (step, started_ns, sampling), self._flight = self._flight, None
        results = sampling.wait() if sampling else []
        started_ns, self._landed_ns = max(started_ns, self._landed_ns), time.time_ns()
        self._pace(step, max(1, self._landed_ns - started_ns) / 1e9)
        for sequence, start, end, _ in step.chunks if step.prefill_tokens else ():
            if start < sequence.prompt_length and sequence in self.scheduler:
                listener = self._requests[sequence.request].listener
                self._events.append(partial(listener.prefilled, end - start, started_ns, self._landed_ns))
        for sequence, sampled in zip(_sampling(step.chunks), results, strict=True):
            sequence.tokens[-1], sequence.awaits_token = sampled.token_id, False
            if sequence in self.scheduler:
                self._advance(sequence, sampled)
        self._hand_over()
        return True

    def _masks(self, sequences: list[Sequence]) -> dict[int, TokenMask]:
        masks = (
            self._requests[each.request].choices[each.choice].allowed if each in self.scheduler else None
            for each in sequences
        )
        return {row: mask for row, mask in enumerate(masks) if mask is not None}

    def _between_layers(self) -> None:
        self.watchdog.heartbeat()
        self._cores.rebalance()

    def _pace(self, step: Step, seconds: float) -> None:
        # A smaller step is bound by reading the weights, and says nothing of the cost of one more token.
        if step.tokens >= _MIN_PREFILL_TOKENS:
            self._prefill_budget = max(_MIN_PREFILL_TOKENS, int(step.tokens * _PREFILL_SECONDS / seconds))

    def _advance(self, sequence: Sequence, sampled: Sampled) -> None:
        self.generated_tokens += 1
        listener, choices, _ = self._requests[sequence.request]
        try:
            progress = choices[sequence.choice].add(sampled.token_id)
        except Exception as error:
            self._fail(sequence.request, error)
            return
        self._events.append(partial(listener.receive, sequence.choice, sampled, progress, sequence.cached_tokens))
        if progress.finish_reason:
            self.scheduler.remove(sequence)
        elif progress.needs_grammar:
            self._unsettled.add(sequence)

    def _fail(self, request: Request, error: Exception) -> None:
        self._events.append(partial(self._requests[request].listener.fail, error))
        self.scheduler.remove(*self._requests[request].sequences.values())

    def _hand_over(self) -> None:
        events, self._events = self._events, []
        if events:
            self._loop.call_soon_threadsafe(lambda: [event() for event in events])


def _sampling(chunks: list[Chunk]) -> list[Sequence]:
    return [chunk.sequence for chunk in chunks if chunk.samples]
