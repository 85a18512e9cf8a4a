"""One request on the event loop: it feeds the engine embeddings, and turns its tokens into deltas."""

import asyncio
import time
from collections.abc import AsyncGenerator

from chiasm.telemetry.traces import Span
from chiasm.v1 import decoder_pb2 as wire
from chiasm_decoder import metrics
from chiasm_decoder.choice import Progress
from chiasm_decoder.encoders import Caller, Encoders, Item
from chiasm_decoder.engine import Engine
from chiasm_decoder.jobs import Job
from chiasm_decoder.sampler import Sampled
from chiasm_decoder.sequence import Embedding, Unit
from chiasm_decoder.vocabulary import Vocabulary


class Generation:
    """Tokens are taken in as they come, and merged into one delta a choice while the reader is behind."""

    def __init__(self, job: Job, engine: Engine, encoders: Encoders, vocabulary: Vocabulary, caller: Caller) -> None:
        self._job = job
        self._engine = engine
        self._encoders = encoders
        self._vocabulary = vocabulary
        self._caller = caller
        self._unfinished = len(job.request.choices)
        self._reasoning_tokens = job.replayed.reasoning_tokens
        self._usage = wire.Usage(
            prompt_tokens=len(job.request.prompt.token_ids),
            completion_tokens=job.replayed.tokens,
            image_tokens=sum(span.end - span.start for span in job.request.prompt.spans),
        )
        self._deltas: dict[int, wire.ChoiceDelta] = {}
        self._error: BaseException | None = None
        self._changed = asyncio.Event()
        self._fetches: list[asyncio.Task[None]] = []
        self._queued_ns: int | None = time.time_ns()  # until its first step
        self._last_token_times: dict[int, float] = {}  # by choice
        self._decoding: Span | None = None

    async def stream(
        self, start: wire.Start | None, cached_tokens: int = 0
    ) -> AsyncGenerator[wire.GenerateResponse, None]:
        """Leaving the stream, for any reason, stops decoding and encoding. `cached_tokens` are an earlier call's."""
        self._usage.cached_tokens = cached_tokens
        self._engine.add(self._job.request, self._job.choices, self)
        try:
            while self._unfinished or self._deltas:
                await self._changed.wait()
                self._changed.clear()
                if self._error:
                    raise self._error
                deltas, self._deltas = self._deltas, {}
                self._usage.reasoning_tokens = sum(self._reasoning_tokens)
                yield wire.GenerateResponse(choices=deltas.values(), usage=self._usage, start=start)
                start = None
        finally:
            self._unfinished = 0
            self._engine.remove(self._job.request)
            for fetch in self._fetches:
                fetch.cancel()
            if self._decoding:
                self._decoding.end()

    def fetch(self, units: list[Unit]) -> None:
        for item in self._job.built.items:
            own = [unit for unit in units if unit in item.slots]
            units = [unit for unit in units if unit not in item.slots]  # a picture may be there twice
            if own and self._unfinished > 0:
                task = asyncio.create_task(self._await_embeddings(item, own))
                task.add_done_callback(self._fetched)
                self._fetches.append(task)

    def prefilled(self, tokens: int, started_ns: int, ended_ns: int) -> None:
        self._leave_queue(started_ns)
        Span("prefill", self._caller.origin.traceparent, started_ns).note({"chiasm.tokens": tokens}).end(ended_ns)

    def receive(self, choice: int, sampled: Sampled, progress: Progress, cached_tokens: int) -> None:
        if not self._usage.completion_tokens:
            self._usage.cached_tokens = cached_tokens
            metrics.PROMPT_TOKENS.inc(self._usage.prompt_tokens)
            metrics.CACHED_TOKENS.inc(cached_tokens)
        self._time_token(choice)
        self._usage.completion_tokens += 1
        self._reasoning_tokens[choice] = progress.reasoning_tokens
        if choice not in self._deltas:
            self._deltas[choice] = wire.ChoiceDelta(index=choice)
        delta = self._deltas[choice]
        delta.token_ids.append(sampled.token_id)
        delta.text += progress.text
        if sampled.logprobs:
            chosen, *top = (self._token(*entry) for entry in sampled.logprobs)
            delta.logprobs.add(chosen=chosen, top=top)
        if progress.finish_reason:
            self._unfinished -= 1
            delta.finish_reason = progress.finish_reason
            if isinstance(progress.stop_reason, str):
                delta.stop_string = progress.stop_reason
            elif progress.stop_reason is not None:
                delta.stop_token_id = progress.stop_reason
        self._changed.set()

    def fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._changed.set()

    def _leave_queue(self, now_ns: int) -> None:
        if self._queued_ns:
            metrics.QUEUE.observe((now_ns - self._queued_ns) / 1e9)
            Span("queue", self._caller.origin.traceparent, self._queued_ns).end(now_ns)
            self._queued_ns = None

    def _time_token(self, choice: int) -> None:
        now = time.monotonic()
        if last := self._last_token_times.get(choice):
            metrics.INTER_TOKEN.observe(now - last)
        self._last_token_times[choice] = now
        self._decoding = self._decoding or Span("decode", self._caller.origin.traceparent)

    async def _await_embeddings(self, item: Item, units: list[Unit]) -> None:
        with metrics.EMBEDDING_WAIT.time():
            await self._encoders.encode(item, units, self._supply, self._caller)

    def _token(self, token_id: int, logprob: float) -> wire.Token:
        return wire.Token(id=token_id, piece=self._vocabulary.pieces[token_id], logprob=logprob)

    def _supply(self, unit: Unit, embedding: Embedding) -> None:
        self._engine.supply(self._job.request, unit, embedding)

    def _fetched(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)
