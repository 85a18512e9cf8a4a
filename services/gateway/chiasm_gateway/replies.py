"""What chat and completion replies have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

from chiasm.documents import Json
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway.schema import GenerationRequest

_FINISH_REASONS = {wire.FINISH_REASON_STOP: "stop", wire.FINISH_REASON_LENGTH: "length"}
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Reply(ABC):
    """Turns the decoder's responses into one whole reply, or into chunks."""

    whole_object: str
    chunk_object: str

    def __init__(self, request: GenerationRequest, reply_id: str, model: str) -> None:
        self._options = request.stream_options
        self._heading: Json = {"id": reply_id, "created": int(time.time()), "model": model}
        self._start = wire.Start()

    def whole(self, responses: list[wire.GenerateResponse]) -> Json:
        merged: dict[int, wire.ChoiceDelta] = {}
        for response in responses:
            self._note_start(response)
            for delta in response.choices:
                text = merged.setdefault(delta.index, wire.ChoiceDelta()).text
                merged[delta.index].MergeFrom(delta)
                merged[delta.index].text = text + delta.text
        choices = [self._whole_choice(merged[index]) for index in sorted(merged)]
        return {**self._heading, "object": self.whole_object, "choices": choices, "usage": _usage(responses[-1].usage)}

    def chunks(self, response: wire.GenerateResponse) -> Iterator[Json]:
        self._note_start(response)
        usage = _usage(response.usage) if self._options.continuous_usage_stats else None
        for delta in response.choices:
            for choice in self._streamed_choices(delta):
                yield self._chunk([choice], usage)

    def closing_chunks(self, usage: wire.Usage) -> Iterator[Json]:
        if self._options.include_usage:
            yield self._chunk([], _usage(usage))

    @abstractmethod
    def _whole_choice(self, delta: wire.ChoiceDelta) -> Json: ...

    @abstractmethod
    def _streamed_choices(self, delta: wire.ChoiceDelta) -> Iterator[Json]: ...

    def _note_start(self, response: wire.GenerateResponse) -> None:
        if response.HasField("start"):
            self._start = response.start
            self._heading["system_fingerprint"] = response.start.system_fingerprint

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        chunk = {**self._heading, "object": self.chunk_object, "choices": choices}
        return {**chunk, "usage": usage} if usage or self._options.include_usage else chunk


def ending(delta: wire.ChoiceDelta) -> Json:
    stop_field = delta.WhichOneof("stop_reason")
    return {
        "finish_reason": _FINISH_REASONS.get(delta.finish_reason),
        "stop_reason": getattr(delta, stop_field) if stop_field else None,
    }


def token_text(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")


def logprob(token: wire.Token) -> float:
    return max(_LOWEST_LOGPROB, token.logprob)


def _usage(usage: wire.Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens, "image_tokens": usage.image_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
