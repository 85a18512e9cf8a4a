"""Chat replies. A whole one is its own stream's deltas, joined."""

import secrets
from collections.abc import Iterable, Iterator

from chiasm.documents import Json
from chiasm.output.calls import Call, Content
from chiasm.output.parser import OutputParser, Reasoning
from chiasm.output.wire import parser_for
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway.replies import Reply, ending, logprob, token_text
from chiasm_gateway.schema import ChatRequest


class ChatReply(Reply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, chat: ChatRequest, request_id: str, model: str) -> None:
        super().__init__(chat, f"chatcmpl-{request_id}", model)
        self._wants_logprobs = chat.logprobs
        self._wants_token_ids = chat.return_token_ids
        offered = [] if chat.tool_choice.type == "none" else chat.tools
        self._tools = {tool.function.name: tool.function.parameters for tool in offered}
        self._parsers: dict[int, OutputParser] = {}
        self._call_counts = [0] * chat.n

    def _whole_choice(self, delta: wire.ChoiceDelta) -> Json:
        texts, calls = {"content": "", "reasoning": ""}, []
        for piece in self._parse(delta):
            for key in texts.keys() & piece.keys():
                texts[key] += piece[key]
            for call in piece.get("tool_calls", ()):
                if "id" in call:
                    calls.append({key: call[key] for key in ("id", "type", "function")})
                else:
                    calls[-1]["function"]["arguments"] += call["function"]["arguments"]
        content, reasoning = texts.values()
        message: Json = {
            "role": "assistant",
            "content": content or (None if calls or reasoning else ""),
            "refusal": None,
        }
        message |= {"reasoning_content": reasoning or None, "reasoning": reasoning or None}
        return {"message": {**message, "tool_calls": calls} if calls else message, **self._closing(delta)}

    def _streamed_choices(self, delta: wire.ChoiceDelta) -> Iterator[Json]:
        opening = [] if delta.index in self._parsers else [{"role": "assistant", "content": ""}]
        # Reasoning and answer never share a chunk, because many clients read only one of them from each.
        *earlier, last = opening + (self._parse(delta) or [{"content": ""}])
        for piece in earlier:
            yield {"index": delta.index, "delta": piece, "logprobs": None, "finish_reason": None}
        yield {"delta": last, **self._closing(delta)}

    def _parse(self, delta: wire.ChoiceDelta) -> list[Json]:
        if delta.index not in self._parsers:
            self._parsers[delta.index] = parser_for(self._start, self._tools)
        pieces: list[Json] = []
        for event in self._parsers[delta.index].feed(delta.text, last=bool(delta.finish_reason)):
            if isinstance(event, Content):
                pieces.append({"content": event.text})
            elif isinstance(event, Reasoning):
                pieces.append({"reasoning_content": event.text, "reasoning": event.text})
            elif isinstance(event, Call):
                pieces.append(self._open_call(delta.index, event.name))
            else:
                call = {"index": self._call_counts[delta.index] - 1, "function": {"arguments": event.text}}
                pieces.append({"tool_calls": [call]})
        return pieces

    def _open_call(self, choice: int, name: str) -> Json:
        self._call_counts[choice] += 1
        call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": {"name": name, "arguments": ""}}
        return {"tool_calls": [{"index": self._call_counts[choice] - 1, **call}]}

    def _closing(self, delta: wire.ChoiceDelta) -> Json:
        logprobs = {"content": logprob_entries(delta.logprobs), "refusal": None} if self._wants_logprobs else None
        closing = {"index": delta.index, "logprobs": logprobs, **ending(delta)}
        if self._wants_token_ids:
            closing["token_ids"] = list(delta.token_ids)
        if delta.finish_reason == wire.FINISH_REASON_STOP and self._call_counts[delta.index] and not delta.stop_string:
            closing["finish_reason"] = "tool_calls"
        return closing


def logprob_entries(logprobs: Iterable[wire.Logprobs]) -> list[Json]:
    return [{**_token(entry.chosen), "top_logprobs": [_token(top) for top in entry.top]} for entry in logprobs]


def _token(token: wire.Token) -> Json:
    return {"token": token_text(token.piece), "logprob": logprob(token), "bytes": list(token.piece)}
