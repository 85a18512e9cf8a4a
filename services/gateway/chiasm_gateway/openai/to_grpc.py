"""From OpenAI's requests to the decoder's."""

import json
from typing import Any, NamedTuple

from chiasm import limits
from chiasm.errors import InvalidRequestError
from chiasm.v1 import decoder_pb2 as wire
from chiasm.v1.common_pb2 import DETAIL_LOW, DETAIL_UNSPECIFIED, KIND_UNSPECIFIED, KIND_VIDEO, Media
from chiasm_gateway.http.request_context import Visit
from chiasm_gateway.openai import schema

_SAMPLING_FIELDS = {field.name for field in wire.Sampling.DESCRIPTOR.fields} - {"logit_bias"}
_EFFORT_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096, "high": 16384, "xhigh": 2**16, "max": 2**31}


class Link(NamedTuple):
    """Media whose bytes are still to be put into the request."""

    place: str
    url: str
    media: Media


def chat_request(chat: schema.ChatRequest, visit: Visit) -> tuple[wire.GenerateRequest, list[Link]]:
    if chat.top_logprobs and not chat.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    request = _common(chat, visit, chat.top_logprobs if chat.logprobs else None)
    if chat.max_completion_tokens is not None:
        if chat.max_tokens not in (None, chat.max_completion_tokens):
            raise InvalidRequestError("max_tokens and max_completion_tokens differ. Give one.", param="max_tokens")
        request.stopping.max_tokens = chat.max_completion_tokens
    if chat.thinking_token_budget is not None:
        request.thinking_budget = chat.thinking_token_budget
    elif chat.reasoning_effort:
        request.thinking_budget = _EFFORT_BUDGETS[chat.reasoning_effort]

    choice = chat.tool_choice
    if (choice.type == "function") != (choice.function is not None):
        raise InvalidRequestError(
            "tool_choice names a function if, and only if, its type is function.", param="tool_choice"
        )
    request.structure.must_call = choice.type == "required"
    request.structure.tool_name = choice.function.name if choice.function else ""
    request.structure.at_most_one_call = not chat.parallel_tool_calls
    links = fill_chat(request.chat, chat)
    if choice.type == "none":
        request.chat.ClearField("tools")
    return request, links


def completion_requests(completion: schema.CompletionRequest, visit: Visit) -> list[wire.GenerateRequest]:
    """One for each prompt."""
    limits.require_within(
        "n", completion.n * len(completion.prompt), 1, limits.MAX_CHOICES, "The number of prompts times"
    )
    if completion.echo and (
        completion.logprobs is not None or not all(isinstance(it, str) for it in completion.prompt)
    ):
        raise InvalidRequestError("echo is supported for text prompts, without logprobs.", param="echo")
    requests = [_common(completion, visit, completion.logprobs) for _ in completion.prompt]
    for request, prompt in zip(requests, completion.prompt, strict=True):
        if isinstance(prompt, str):
            request.raw_text.CopyFrom(wire.RawText(text=prompt, omit_special_tokens=not completion.add_special_tokens))
        else:
            request.token_ids.CopyFrom(wire.TokenIds(ids=prompt))
    return requests


def tokenize_request(given: schema.TokenizeRequest, visit: Visit) -> tuple[wire.TokenizeRequest, list[Link]]:
    request = wire.TokenizeRequest(with_pieces=given.return_token_strs, cache_salt=visit.salt(""))
    if given.prompt is None and given.messages:
        if given.add_special_tokens:
            raise InvalidRequestError(
                "With messages, the template adds the special tokens.", param="add_special_tokens"
            )
        return request, fill_chat(request.chat, given)
    if given.prompt is None or given.model_fields_set & (schema.Conversation.model_fields.keys() - {"model"}):
        raise InvalidRequestError("Give either prompt, or messages and their options.", param="prompt")
    request.raw_text.CopyFrom(wire.RawText(text=given.prompt, omit_special_tokens=given.add_special_tokens is False))
    return request, []


def detokenize_request(given: schema.DetokenizeRequest, visit: Visit) -> wire.DetokenizeRequest:
    return wire.DetokenizeRequest(token_ids=given.tokens)


def fill_chat(chat: wire.Chat, given: schema.Conversation) -> list[Link]:
    """In place, which saves copying a large request."""
    if given.continue_final_message and given.add_generation_prompt:
        problem = "continue_final_message and add_generation_prompt cannot both be true."
        raise InvalidRequestError(problem, param="continue_final_message")
    chat.SetInParent()
    if given.continue_final_message or given.add_generation_prompt is False:
        chat.ending = wire.ENDING_CONTINUE if given.continue_final_message else wire.ENDING_BARE
    chat.template_date = given.template_date
    chat.template_variables = _dump({key: it for key, it in given.chat_template_kwargs.items() if it is not None})
    for tool in given.tools:
        function = tool.function
        parameters = _dump(function.parameters)
        chat.tools.add(
            name=function.name, description=function.description, parameters=parameters, strict=function.strict
        )
    return [link for i, message in enumerate(given.messages) for link in _add_message(chat, message, f"messages[{i}]")]


def _add_message(chat: wire.Chat, message: schema.Message, place: str) -> list[Link]:
    if message.content is None and message.role != "assistant":
        raise InvalidRequestError(f"{place}.content is required.", param=f"{place}.content")
    if len({message.reasoning, message.reasoning_content} - {""}) > 1:
        raise InvalidRequestError(f"{place} has two different reasonings. Give one.", param=f"{place}.reasoning")
    added = chat.messages.add(
        role="system" if message.role == "developer" else message.role,
        reasoning=message.reasoning or message.reasoning_content,
        name=message.name,
        tool_call_id=message.tool_call_id,
    )
    for call in message.tool_calls:
        arguments = call.function.arguments
        added.tool_calls.add(
            id=call.id, name=call.function.name, arguments=arguments if isinstance(arguments, str) else _dump(arguments)
        )
    content, links = message.content or [], []
    is_blank = all(isinstance(part, schema.TextPart) and not part.text for part in content)
    if message.role == "assistant" and isinstance(message.refusal, str) and is_blank:
        content = [schema.TextPart(type="text", text=message.refusal)]
    for j, part in enumerate(content):
        if isinstance(part, schema.TextPart):
            added.content.add(text=part.text)
        else:
            media = added.content.add().media
            media.SetInParent()
            media.kind = KIND_VIDEO if part.type == "video_url" else KIND_UNSPECIFIED
            media.detail = DETAIL_LOW if part.source.detail == "low" else DETAIL_UNSPECIFIED
            links.append(Link(f"{place}.content[{j}].{part.type}.url", part.source.url, media))
    return links


def _common(given: schema.GenerationRequest, visit: Visit, top_logprobs: int | None) -> wire.GenerateRequest:
    return wire.GenerateRequest(
        sampling=wire.Sampling(
            logit_bias={int(token): bias for token, bias in given.logit_bias.items()},
            **{name: getattr(given, name) for name in _SAMPLING_FIELDS},
        ),
        stopping=wire.Stopping(
            max_tokens=given.max_tokens,
            min_tokens=given.min_tokens,
            strings=given.stop,
            token_ids=given.stop_token_ids,
            ignore_eos=given.ignore_eos,
        ),
        structure=wire.Structure(json_schema=_json_schema(given.response_format)),
        n=given.n,
        top_logprobs=top_logprobs,
        request_id=visit.id,
        traceparent=visit.traceparent,
        cache_salt=visit.salt(given.cache_salt),
        priority=given.priority,
    )


def _json_schema(wanted: schema.ResponseFormat) -> str:
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        problem = "response_format has a json_schema if, and only if, its type is json_schema."
        raise InvalidRequestError(problem, param="response_format")
    if wanted.json_schema:
        return _dump(wanted.json_schema.schema_)
    return _dump({"type": "object"}) if wanted.type == "json_object" else ""


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
