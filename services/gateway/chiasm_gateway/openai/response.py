"""What chat and completion replies have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

from chiasm.documents import Json
from chiasm.errors import InvalidRequestError
from chiasm.net.admission import REPLY_TOO_LARGE, ReplyBuffer
from chiasm.output.wire import later_release
from chiasm.system.resources import MIB
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway.openai.schema import GenerationRequest

_FINISH_REASONS = {
    wire.FINISH_REASON_UNSPECIFIED: None,
    wire.FINISH_REASON_STOP: "stop",
    wire.FINISH_REASON_LENGTH: "length",
}
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
# What a whole reply takes for a typical token, and for each of its log-probabilities.
_TOKEN_BYTES, _LOGPROB_BYTES = 16, 96


class Reply(ABC):
    """Turns the decoder's responses into one whole reply, or into chunks."""

    whole_object: str
    chunk_object: str

    def __init__(self, request: GenerationRequest, reply_id: str, model: str, buffer: ReplyBuffer) -> None:
        self._buffer = buffer
        self._options = request.stream_options
        self._heading: Json = {"id": reply_id, "created": int(time.time()), "model": model}
        self._start = wire.Start()
        self._usage = wire.Usage()

    def keep(self, response: wire.GenerateResponse) -> None:
        """Adds a response to the whole reply."""
        self._note_start(response)
        self._usage = response.usage
        for delta in response.choices:
            self._keep(delta)

    def whole(self) -> Json:
        """For `json_parts`."""
        choices = self._whole_choices()
        return {**self._heading, "object": self.whole_object, "choices": choices, "usage": _usage(self._usage)}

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
    def _keep(self, delta: wire.ChoiceDelta) -> None: ...

    @abstractmethod
    def _whole_choices(self) -> list[Json]: ...

    @abstractmethod
    def _streamed_choices(self, delta: wire.ChoiceDelta) -> Iterator[Json]: ...

    def _note_start(self, response: wire.GenerateResponse) -> None:
        if response.HasField("start"):
            self._start.CopyFrom(response.start)
            self._heading["system_fingerprint"] = response.start.system_fingerprint

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        chunk = {**self._heading, "object": self.chunk_object, "choices": choices}
        return {**chunk, "usage": usage} if usage or self._options.include_usage else chunk


def require_reply_fits(buffer: ReplyBuffer, tokens: int, top_logprobs: int | None, cause: str) -> None:
    """Refuses a reply that is not streamed and could outgrow its buffer. `cause` names the fields that decide."""
    size = tokens * (_TOKEN_BYTES + (0 if top_logprobs is None else (1 + top_logprobs) * _LOGPROB_BYTES))
    if size > buffer.max_bytes:
        raise InvalidRequestError(
            f"With {cause} the reply could grow to {size / MIB:.0f} MiB, and the limit for one that is not streamed "
            f"is {buffer.max_bytes // MIB} MiB (--max-reply-mib).",
            code=REPLY_TOO_LARGE,
        )


def ending(delta: wire.ChoiceDelta) -> Json:
    if delta.finish_reason not in _FINISH_REASONS:
        raise later_release(f"the finish reason {delta.finish_reason}")
    stop_field = delta.WhichOneof("stop_reason")
    return {
        "finish_reason": _FINISH_REASONS[delta.finish_reason],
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
