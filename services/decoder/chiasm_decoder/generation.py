"""One request on the event loop: it feeds the engine embeddings, and turns its tokens into deltas."""

import asyncio
from collections.abc import AsyncGenerator

from chiasm.v1 import decoder_pb2 as wire
from chiasm_decoder.detokenizer import Detokenizer
from chiasm_decoder.encoders import Encoders
from chiasm_decoder.engine import Engine
from chiasm_decoder.prompts import BuiltPrompt
from chiasm_decoder.sampler import Sampled
from chiasm_decoder.sequence import Embedding, Request, Unit
from chiasm_decoder.vocabulary import Vocabulary


class Generation:
    """Tokens are taken in as they come, and merged into one delta a choice while the reader is behind."""

    def __init__(
        self,
        request: Request,
        built: BuiltPrompt,
        engine: Engine,
        encoders: Encoders,
        vocabulary: Vocabulary,
        deadline: float | None,
    ) -> None:
        self._request = request
        self._pictures = built.pictures
        self._engine = engine
        self._encoders = encoders
        self._vocabulary = vocabulary
        self._deadline = deadline
        drop_space = vocabulary.drops_first_space and built.text is not None
        self._unfinished = {
            choice: Detokenizer(request.options.stop_strings, drop_first_space=drop_space)
            for choice in range(request.choices)
        }
        self._generated = [0] * request.choices
        self._usage = wire.Usage(
            prompt_tokens=len(request.prompt.token_ids),
            image_tokens=sum(span.end - span.start for span in request.prompt.spans),
        )
        self._deltas: dict[int, wire.ChoiceDelta] = {}
        self._error: BaseException | None = None
        self._changed = asyncio.Event()
        self._fetches: list[asyncio.Task[None]] = []

    async def stream(self) -> AsyncGenerator[wire.GenerateResponse, None]:
        """Leaving the stream, for any reason, stops both decoding and encoding."""
        self._engine.add(self._request, self)
        try:
            while self._unfinished or self._deltas:
                await self._changed.wait()
                self._changed.clear()
                if self._error:
                    raise self._error
                deltas, self._deltas = self._deltas, {}
                yield wire.GenerateResponse(choices=deltas.values(), usage=self._usage)
        finally:
            self._unfinished.clear()
            self._engine.remove(self._request)
            for fetch in self._fetches:
                fetch.cancel()

    def fetch(self, units: list[Unit]) -> None:
        for picture in self._pictures:
            own = [unit for unit in units if unit in picture.slots]
            units = [unit for unit in units if unit not in picture.slots]  # a picture may be there twice
            if own and self._unfinished:
                task = asyncio.create_task(self._encoders.encode(picture, own, self._supply, self._deadline))
                task.add_done_callback(self._fetched)
                self._fetches.append(task)

    def receive(self, choice: int, sampled: Sampled, cached_tokens: int) -> None:
        if choice not in self._unfinished:
            return  # the engine ran on for a step after a stop string
        options, detokenizer, token_id = self._request.options, self._unfinished[choice], sampled.token_id
        if not self._usage.completion_tokens:
            self._usage.cached_tokens = cached_tokens
        self._usage.completion_tokens += 1
        self._generated[choice] += 1
        if choice not in self._deltas:
            self._deltas[choice] = wire.ChoiceDelta(index=choice)
        delta = self._deltas[choice]
        delta.token_ids.append(token_id)
        if sampled.logprobs:
            chosen, *top = (self._token(*entry) for entry in sampled.logprobs)
            delta.logprobs.add(chosen=chosen, top=top)

        if token_id in options.stop_token_ids:
            delta.stop_token_id = token_id
        elif token_id not in self._vocabulary.special_ids:
            may_stop = self._generated[choice] > options.min_tokens
            delta.text += detokenizer.add(self._vocabulary.piece(token_id), may_stop=may_stop)
            if detokenizer.stop_string is not None:
                delta.stop_string = detokenizer.stop_string
                self._engine.end_choice(self._request, choice)

        has_stopped = delta.HasField("stop_reason")
        if has_stopped or self._generated[choice] == options.max_tokens:
            delta.finish_reason = wire.FINISH_REASON_STOP if has_stopped else wire.FINISH_REASON_LENGTH
            delta.text += self._unfinished.pop(choice).finish()
        self._changed.set()

    def fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._changed.set()

    def _token(self, token_id: int, logprob: float) -> wire.Token:
        return wire.Token(id=token_id, piece=self._vocabulary.piece(token_id), logprob=logprob)

    def _supply(self, unit: Unit, embedding: Embedding) -> None:
        self._engine.supply(self._request, unit, embedding)

    def _fetched(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)
