"""One request on the event loop: it feeds the engine embeddings and token masks, and turns its tokens into deltas."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Coroutine
from typing import Any, NamedTuple

from chiasm.errors import ChiasmError
from chiasm.net.admission import ReplyBuffer
from chiasm.system.resources import MIB
from chiasm.telemetry.traces import Span
from chiasm.v1 import decoder_pb2 as wire
from chiasm_decoder import metrics
from chiasm_decoder.encoder_client import Caller, Encoders, Item
from chiasm_decoder.engine.engine import Engine
from chiasm_decoder.engine.interfaces import Progress
from chiasm_decoder.engine.sampler import Sampled
from chiasm_decoder.request import Embedding, Unit
from chiasm_decoder.server.preprocessor import Answer
from chiasm_decoder.tokenizer.tokenizer import Vocabulary

# What an unsent token takes as Python objects, and each of its log-probabilities.
_TOKEN_BYTES, _LOGPROB_BYTES = 320, 120
_MAX_UNSENT_BYTES = 128 * MIB
_RESPONSE_BYTES = MIB // 2  # of unsent tokens go into one response, which takes a few milliseconds to build


class _Token(NamedTuple):
    choice: int
    sampled: Sampled
    progress: Progress

    @property
    def size(self) -> int:
        return _TOKEN_BYTES + _LOGPROB_BYTES * len(self.sampled.logprobs or ())


class Generation:
    """Tokens are taken in as they come, and merged into one delta a choice while the reader is behind."""

    def __init__(
        self,
        answer: Answer,
        items: list[Item],
        engine: Engine,
        encoders: Encoders,
        vocabulary: Vocabulary,
        caller: Caller,
    ) -> None:
        self._answer = answer
        self._items = items
        self._engine = engine
        self._encoders = encoders
        self._vocabulary = vocabulary
        self._caller = caller
        self._unfinished = len(answer.request.choices)
        self._reasoning_tokens = {index: own.last.reasoning_tokens for index, own in answer.replayed.items()}
        self.usage = wire.Usage(
            prompt_tokens=len(answer.request.prompt.token_ids),
            completion_tokens=sum(len(own.token_ids) for own in answer.replayed.values()),
            image_tokens=sum(span.end - span.start for span in answer.request.prompt.spans),
        )
        self._has_tokens = self.usage.completion_tokens > 0
        self._unsettled: list[_Token] = []  # the grammar has yet to see them
        self._is_settling = False
        self._unsent: deque[_Token] = deque()
        too_slow = f"The reader is too slow: a decoder keeps at most {_MAX_UNSENT_BYTES // MIB} MiB of unsent tokens."
        self._buffer = ReplyBuffer(caller.account, _MAX_UNSENT_BYTES, too_slow)
        self._error: BaseException | None = None
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._queued_ns: int | None = time.time_ns()  # until its first step
        self._last_token_times: dict[int, float] = {}  # by choice
        self._decoding: Span | None = None

    async def stream(
        self, start: wire.Start | None, cached_tokens: int = 0
    ) -> AsyncGenerator[wire.GenerateResponse, None]:
        """Leaving the stream, for any reason, stops decoding and encoding. `cached_tokens` are an earlier call's."""
        self.usage.cached_tokens = cached_tokens
        self._engine.add(self._answer.request, self._answer.choices, self)
        try:
            while self._unfinished:
                if self._unsent or self._error:
                    await asyncio.sleep(0)  # a backlog must not keep other requests off the event loop
                else:
                    self._changed.clear()
                    await self._changed.wait()
                if self._error:
                    raise self._error
                yield self._next_response(start)
                start = None
        finally:
            self._unfinished = 0
            self._engine.remove(self._answer.request)
            for task in self._tasks:
                task.cancel()
            if self._decoding:
                self._decoding.end()

    def fetch(self, units: list[Unit]) -> None:
        for item in self._items:
            own = [unit for unit in units if unit in item.slots]
            units = [unit for unit in units if unit not in item.slots]  # a picture may be there twice
            if own:
                self._spawn(self._await_embeddings(item, own))

    def prefilled(self, tokens: int, started_ns: int, ended_ns: int) -> None:
        self._leave_queue(started_ns)
        Span("prefill", self._caller.origin.traceparent, started_ns).note({"chiasm.tokens": tokens}).end(ended_ns)

    def receive(self, choice: int, sampled: Sampled, progress: Progress, cached_tokens: int) -> None:
        if not self._unfinished:
            return
        if not self._has_tokens:
            self._has_tokens, self.usage.cached_tokens = True, cached_tokens
            metrics.PROMPT_TOKENS.inc(self.usage.prompt_tokens)
            metrics.CACHED_TOKENS.inc(cached_tokens)
        self._time_token(choice)
        if not progress.needs_grammar:
            self._queue(_Token(choice, sampled, progress))
            return
        self._unsettled.append(_Token(choice, sampled, progress))
        if not self._is_settling:
            self._is_settling = True
            self._spawn(self._settle())

    def fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._changed.set()

    async def _settle(self) -> None:
        """A choice gets no further token until it is settled, so each is here at most once."""
        while self._unsettled:
            tokens, self._unsettled = self._unsettled, []
            settled = await self._answer.settle({token.choice: token.progress for token in tokens})
            self._engine.resume(self._answer.request, settled)
            for token in tokens:
                self._queue(token._replace(progress=settled[token.choice]))
        self._is_settling = False

    def _queue(self, token: _Token) -> None:
        try:
            self._buffer.add(token.size)
        except ChiasmError as error:
            self.fail(error)
            self._engine.remove(self._answer.request)  # now, because the reader may never look again
            return
        self._unsent.append(token)
        self._changed.set()

    def _next_response(self, start: wire.Start | None) -> wire.GenerateResponse:
        by_choice, size = defaultdict[int, list[_Token]](list), 0
        while self._unsent and size < _RESPONSE_BYTES:
            token = self._unsent.popleft()
            by_choice[token.choice].append(token)
            size += token.size
        self._buffer.remove(size)
        response = wire.GenerateResponse(start=start)
        for choice, tokens in by_choice.items():
            self._fill_delta(response.choices.add(index=choice), tokens)
            self.usage.completion_tokens += len(tokens)
            self._reasoning_tokens[choice] = tokens[-1].progress.reasoning_tokens
            self._unfinished -= bool(tokens[-1].progress.finish_reason)
        self.usage.reasoning_tokens = sum(self._reasoning_tokens.values())
        response.usage.CopyFrom(self.usage)
        return response

    def _fill_delta(self, delta: wire.ChoiceDelta, tokens: list[_Token]) -> None:
        pieces, last = self._vocabulary.pieces, tokens[-1].progress
        delta.text = "".join([token.progress.text for token in tokens])
        for _, (token_id, logprobs), progress in tokens:
            delta.token_ids.append(token_id)
            if logprobs:
                chosen, *top = (wire.Token(id=each, piece=pieces[each], logprob=value) for each, value in logprobs)
                delta.logprobs.add(
                    chosen=chosen,
                    top=top,
                    hidden_bytes=progress.hidden_bytes,
                    drops_partial_character=progress.drops_partial_character,
                )
        delta.finish_reason = last.finish_reason
        if isinstance(last.stop_reason, str):
            delta.stop_string = last.stop_reason
        elif last.stop_reason is not None:
            delta.stop_token_id = last.stop_reason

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

    def _supply(self, unit: Unit, embedding: Embedding) -> None:
        self._engine.supply(self._answer.request, unit, embedding)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs work that ends with the stream, and whose failure is the request's."""
        if not self._unfinished:
            work.close()
            return
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)
