"""Replies to /v1/completions: the model's raw text, for one prompt or several."""

import asyncio
import codecs
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from chiasm.documents import Json
from chiasm.net.admission import ReplyBuffer
from chiasm.tasks import gather_or_cancel
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway.http.json_parts import GrowingArray, GrowingString
from chiasm_gateway.openai.response import Reply, ending, logprob, token_text
from chiasm_gateway.openai.schema import CompletionRequest
from chiasm_gateway.routing.multiplexer import Responses
from chiasm_gateway.routing.usage import total_usage


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"

    def __init__(self, completion: CompletionRequest, request_id: str, model: str, buffer: ReplyBuffer) -> None:
        super().__init__(completion, f"cmpl-{request_id}", model, buffer)
        self._wants_logprobs = completion.logprobs is not None
        prompts = [prompt for prompt in completion.prompt for _ in range(completion.n)]
        self._echoes = dict(enumerate(prompts)) if completion.echo else {}
        self._whole: dict[int, Json] = {}
        self._offsets: dict[int, int] = defaultdict(int)
        self._utf8 = defaultdict[int, codecs.IncrementalDecoder](
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )

    def _keep(self, delta: wire.ChoiceDelta) -> None:
        new = self._choice(delta)
        if delta.index not in self._whole:
            logprobs = new["logprobs"] and {name: GrowingArray(self._buffer) for name in new["logprobs"]}
            self._whole[delta.index] = new | {"text": GrowingString(self._buffer), "logprobs": logprobs}
        whole = self._whole[delta.index]
        whole["text"].add(new["text"])
        for name, items in (new["logprobs"] or {}).items():
            whole["logprobs"][name].add(items)
        whole |= ending(delta)

    def _whole_choices(self) -> list[Json]:
        return [self._whole[index] for index in sorted(self._whole)]

    def _choice(self, delta: wire.ChoiceDelta) -> Json:
        text = f"{self._echoes.pop(delta.index, '')}{delta.text}"
        logprobs = self._logprobs(delta) if self._wants_logprobs else None
        return {"index": delta.index, "text": text, "logprobs": logprobs, **ending(delta)}

    def _streamed_choices(self, delta: wire.ChoiceDelta) -> Iterator[Json]:
        yield self._choice(delta)

    def _logprobs(self, delta: wire.ChoiceDelta) -> Json:
        offsets = []
        for entry in delta.logprobs:
            offsets.append(self._offsets[delta.index])
            self._offsets[delta.index] += len(self._utf8[delta.index].decode(entry.chosen.piece))
        return {
            "tokens": [token_text(entry.chosen.piece) for entry in delta.logprobs],
            "token_logprobs": [logprob(entry.chosen) for entry in delta.logprobs],
            "top_logprobs": [
                {token_text(token.piece): logprob(token) for token in (*entry.top, entry.chosen)}
                for entry in delta.logprobs
            ],
            "text_offset": offsets,
        }


async def merge(streams: list[Responses], choices_each: int) -> AsyncGenerator[wire.GenerateResponse, None]:
    """As one stream, with the choices numbered on. It begins once all have, so that a bad prompt gets its status."""
    pending: asyncio.Queue[wire.GenerateResponse | None] = asyncio.Queue()
    usages: dict[int, wire.Usage] = {}
    may_begin = asyncio.Event()
    places = asyncio.Semaphore(len(streams))  # beyond these, a slow reader's backlog stays where it is counted

    async def pump(number: int, stream: Responses) -> None:
        async with aclosing(stream):
            async for response in stream:
                for delta in response.choices:
                    delta.index += number * choices_each
                usages[number] = response.usage
                if len(usages) == len(streams):
                    may_begin.set()
                await places.acquire()
                pending.put_nowait(response)

    def end(_: object) -> None:
        may_begin.set()
        pending.put_nowait(None)

    pumps = asyncio.create_task(gather_or_cancel(pump(number, stream) for number, stream in enumerate(streams)))
    pumps.add_done_callback(end)
    try:
        await may_begin.wait()
        while len(usages) == len(streams) and (response := await pending.get()):
            places.release()
            start = response.start if response.HasField("start") else None
            yield wire.GenerateResponse(choices=response.choices, usage=total_usage(usages.values()), start=start)
            await asyncio.sleep(0)
        await pumps
    finally:
        pumps.cancel()
