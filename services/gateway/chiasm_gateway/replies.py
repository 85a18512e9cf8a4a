"""From the decoder's deltas to OpenAI's replies, whole and in chunks."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway.schema import ChatRequest

Json: TypeAlias = dict[str, Any]

_FINISH_REASONS = {wire.FINISH_REASON_STOP: "stop", wire.FINISH_REASON_LENGTH: "length"}
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ChatReply:
    def __init__(self, chat: ChatRequest, request_id: str, model: str) -> None:
        self._chat = chat
        self._heading = {"id": request_id, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()

    def whole(self, responses: list[wire.GenerateResponse]) -> Json:
        deltas: list[list[wire.ChoiceDelta]] = [[] for _ in range(self._chat.n)]
        for response in responses:
            for delta in response.choices:
                deltas[delta.index].append(delta)
        choices = [
            {
                "message": {"role": "assistant", "content": "".join(delta.text for delta in own), "refusal": None},
                **self._choice(own[-1], (entry for delta in own for entry in delta.logprobs)),
            }
            for own in deltas
        ]
        return {**self._heading, "object": "chat.completion", "choices": choices, "usage": _usage(responses[-1].usage)}

    def chunks(self, response: wire.GenerateResponse) -> Iterator[Json]:
        for delta in response.choices:
            if delta.index not in self._begun:
                self._begun.add(delta.index)
                opening = {"role": "assistant", "content": ""}
                yield self._chunk([{"index": delta.index, "delta": opening, "logprobs": None, "finish_reason": None}])
            yield self._chunk([{"delta": {"content": delta.text}, **self._choice(delta, delta.logprobs)}])

    def closing_chunks(self, usage: wire.Usage) -> Iterator[Json]:
        if self._chat.stream_options.include_usage:
            yield {**self._chunk([]), "usage": _usage(usage)}

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = {**self._heading, "object": "chat.completion.chunk", "choices": choices}
        return {**chunk, "usage": None} if self._chat.stream_options.include_usage else chunk

    def _choice(self, last: wire.ChoiceDelta, logprobs: Iterable[wire.Logprobs]) -> Json:
        content = [{**_token(entry.chosen), "top_logprobs": [_token(top) for top in entry.top]} for entry in logprobs]
        stop_field = last.WhichOneof("stop_reason")
        return {
            "index": last.index,
            "logprobs": {"content": content, "refusal": None} if self._chat.logprobs else None,
            "finish_reason": _FINISH_REASONS.get(last.finish_reason),
            "stop_reason": getattr(last, stop_field) if stop_field else None,
        }


def _token(token: wire.Token) -> Json:
    return {
        "token": token.piece.decode(errors="backslashreplace"),
        "logprob": max(_LOWEST_LOGPROB, token.logprob),
        "bytes": list(token.piece),
    }


def _usage(usage: wire.Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens, "image_tokens": usage.image_tokens},
    }
