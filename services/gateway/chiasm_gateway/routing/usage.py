"""Measures what one call to a decoder costs: the memory of its output, and the tokens charged to its API key."""

from collections.abc import Collection
from dataclasses import dataclass, field

from chiasm.net.admission import ReplyBuffer
from chiasm.v1 import decoder_pb2 as wire

_CHARACTERS_PER_TOKEN = 4
_TOKENS_PER_FILE = 256


@dataclass
class UsageMeter:
    """The running cost of one prompt. The router keeps it current, so it is right even if the call is cancelled."""

    buffer: ReplyBuffer  # counts the output that the gateway holds; all of a request's prompts share it
    usage: wire.Usage = field(default_factory=wire.Usage)  # as the decoder last reported it
    estimate: int = 0  # the tokens to charge if the client disconnects before the decoder has reported any

    @property
    def charged_tokens(self) -> int:
        reported = self.usage.prompt_tokens + self.usage.completion_tokens
        return reported or self.estimate


def total_usage(usages: Collection[wire.Usage]) -> wire.Usage:
    names = wire.Usage.DESCRIPTOR.fields_by_name
    return wire.Usage(**{name: sum(getattr(usage, name) for usage in usages) for name in names})


def estimate_tokens(request: wire.GenerateRequest | wire.ScoreRequest) -> int:
    """Estimates the tokens of a request's input from its size, because the gateway has no tokenizer."""
    if isinstance(request, wire.ScoreRequest):
        return estimate_tokens(request.request) + len(request.answer_token_ids)
    parts = [part for message in request.chat.messages for part in message.content]
    characters = len(request.raw_text.text) + sum(len(part.text) for part in parts)
    characters += sum(tool.ByteSize() for tool in request.chat.tools)
    files = sum(1 for part in parts if part.HasField("media"))
    return 1 + len(request.token_ids.ids) + characters // _CHARACTERS_PER_TOKEN + files * _TOKENS_PER_FILE
