"""Replies to /v1/completions: the model's raw text, for one prompt or several."""

import asyncio
import codecs
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from chiasm.documents import Json
from chiasm.tasks import gather_or_cancel
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway.line import Responses
from chiasm_gateway.replies import Reply, ending, logprob, token_text
from chiasm_gateway.schema import CompletionRequest


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"

    def __init__(self, completion: CompletionRequest, request_id: str, model: str) -> None:
        super().__init__(completion, f"cmpl-{request_id}", model)
        self._wants_logprobs = completion.logprobs is not None
        prompts = [prompt for prompt in completion.prompt for _ in range(completion.n)]
        self._echoes = dict(enumerate(prompts)) if completion.echo else {}
        self._offsets: dict[int, int] = defaultdict(int)
        self._utf8 = defaultdict[int, codecs.IncrementalDecoder](
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )

    def _whole_choice(self, delta: wire.ChoiceDelta) -> Json:
        text = f"{self._echoes.pop(delta.index, '')}{delta.text}"
        logprobs = self._logprobs(delta) if self._wants_logprobs else None
        return {"index": delta.index, "text": text, "logprobs": logprobs, **ending(delta)}

    def _streamed_choices(self, delta: wire.ChoiceDelta) -> Iterator[Json]:
        yield self._whole_choice(delta)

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

    async def pump(number: int, stream: Responses) -> None:
        async with aclosing(stream):
            async for response in stream:
                for delta in response.choices:
                    delta.index += number * choices_each
                usages[number] = response.usage
                pending.put_nowait(response)
                if len(usages) == len(streams):
                    may_begin.set()

    def end(_: object) -> None:
        may_begin.set()
        pending.put_nowait(None)

    pumps = asyncio.create_task(gather_or_cancel(pump(number, stream) for number, stream in enumerate(streams)))
    pumps.add_done_callback(end)
    try:
        await may_begin.wait()
        while len(usages) == len(streams) and (response := await pending.get()):
            totals = {
                field.name: sum(getattr(usage, field.name) for usage in usages.values())
                for field in wire.Usage.DESCRIPTOR.fields
            }
            start = response.start if response.HasField("start") else None
            yield wire.GenerateResponse(choices=response.choices, usage=wire.Usage(**totals), start=start)
        await pumps
    finally:
        pumps.cancel()
