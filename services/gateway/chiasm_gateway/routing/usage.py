"""What one call to a decoder costs: the memory of its reply, and the tokens that its API key is charged."""

from collections.abc import Collection
from dataclasses import dataclass, field

from chiasm.net.admission import ReplyBuffer
from chiasm.v1 import decoder_pb2 as wire

_CHARACTERS_PER_TOKEN, _TOKENS_PER_FILE = 4, 256


@dataclass
class Tally:
    buffer: ReplyBuffer
    usage: wire.Usage = field(default_factory=wire.Usage)  # as the decoder last reported it
    estimate: int = 0  # is charged if the client leaves before the decoder has reported any

    @property
    def charged_tokens(self) -> int:
        return self.usage.prompt_tokens + self.usage.completion_tokens or self.estimate


def total_usage(usages: Collection[wire.Usage]) -> wire.Usage:
    names = wire.Usage.DESCRIPTOR.fields_by_name
    return wire.Usage(**{name: sum(getattr(usage, name) for usage in usages) for name in names})


def estimate_tokens(request: wire.GenerateRequest | wire.ScoreRequest) -> int:
    """A rough count, because the gateway has no tokenizer."""
    if isinstance(request, wire.ScoreRequest):
        return estimate_tokens(request.request) + len(request.answer_token_ids)
    parts = [part for message in request.chat.messages for part in message.content]
    characters = len(request.raw_text.text) + sum(len(part.text) for part in parts)
    characters += sum(tool.ByteSize() for tool in request.chat.tools)
    files = sum(part.HasField("media") for part in parts)
    return 1 + len(request.token_ids.ids) + characters // _CHARACTERS_PER_TOKEN + files * _TOKENS_PER_FILE
