"""From an OpenAI request to the decoder's."""

from chiasm.errors import InvalidRequestError
from chiasm.v1 import decoder_pb2 as wire
from chiasm.v1.common_pb2 import DETAIL_LOW, DETAIL_UNSPECIFIED
from chiasm_gateway.data_urls import read_data_url
from chiasm_gateway.schema import ChatRequest, TextPart

_SAMPLING_FIELDS = {field.name for field in wire.Sampling.DESCRIPTOR.fields} - {"logit_bias"}


def to_generate_request(chat: ChatRequest, request_id: str) -> wire.GenerateRequest:
    if chat.top_logprobs and not chat.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    limits = {chat.max_tokens, chat.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise InvalidRequestError("max_tokens and max_completion_tokens differ. Give one.", param="max_tokens")

    request = wire.GenerateRequest(
        chat=wire.Chat(),
        sampling=wire.Sampling(
            logit_bias={int(token): bias for token, bias in chat.logit_bias.items()},
            **{name: getattr(chat, name) for name in _SAMPLING_FIELDS},
        ),
        stopping=wire.Stopping(
            max_tokens=next(iter(limits), None),
            min_tokens=chat.min_tokens,
            strings=chat.stop,
            token_ids=chat.stop_token_ids,
            ignore_eos=chat.ignore_eos,
        ),
        n=chat.n,
        top_logprobs=chat.top_logprobs if chat.logprobs else None,
        request_id=request_id,
    )
    for i, message in enumerate(chat.messages):
        parts = request.chat.messages.add(role=message.role).content
        for j, part in enumerate(message.content):
            if isinstance(part, TextPart):
                parts.add(text=part.text)
            else:
                media = parts.add().media  # filled in place, which saves copying a large file
                media.data = read_data_url(part.image_url.url, f"messages[{i}].content[{j}].image_url.url")
                media.detail = DETAIL_LOW if part.image_url.detail == "low" else DETAIL_UNSPECIFIED
    return request
