"""Chat replies. A whole one is its own stream's deltas, joined."""

import secrets
from collections import defaultdict
from collections.abc import Iterator

from chiasm.documents import Json
from chiasm.net.admission import ReplyBuffer
from chiasm.output.calls import Call, Content
from chiasm.output.parser import OutputParser, Reasoning
from chiasm.output.wire import parser_for
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway.http.json_parts import GrowingArray, GrowingString
from chiasm_gateway.openai.logprobs import LogprobsByPart
from chiasm_gateway.openai.response import Reply, ending
from chiasm_gateway.openai.schema import ChatRequest

_CALL_BYTES = 1024  # as Python objects


class _WholeChoice:
    def __init__(self, buffer: ReplyBuffer) -> None:
        self._buffer = buffer
        self._content, self._reasoning = GrowingString(buffer), GrowingString(buffer)
        self._logprobs, self._token_ids = GrowingArray(buffer), GrowingArray(buffer)
        self._calls: list[Json] = []
        self._closing: Json = {}

    def add(self, pieces: list[Json], closing: Json) -> None:
        """Takes what a stream would send for one delta."""
        for piece in pieces:
            self._content.add(piece.get("content", ""))
            self._reasoning.add(piece.get("reasoning", ""))
            for call in piece.get("tool_calls", ()):
                if "id" in call:
                    self._buffer.add(_CALL_BYTES)
                    function = call["function"] | {"arguments": GrowingString(self._buffer)}
                    self._calls.append({"id": call["id"], "type": call["type"], "function": function})
                self._calls[-1]["function"]["arguments"].add(call["function"]["arguments"])
        if closing["logprobs"]:
            self._logprobs.add(closing["logprobs"]["content"])
            closing["logprobs"]["content"] = self._logprobs
        if "token_ids" in closing:
            self._token_ids.add(closing["token_ids"])
            closing["token_ids"] = self._token_ids
        self._closing = closing

    def to_json(self) -> Json:
        message: Json = {
            "role": "assistant",
            "content": self._content or (None if self._calls or self._reasoning else ""),
            "refusal": None,
            "reasoning_content": self._reasoning or None,
            "reasoning": self._reasoning or None,
        }
        return {"message": {**message, "tool_calls": self._calls} if self._calls else message, **self._closing}


class ChatReply(Reply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, chat: ChatRequest, request_id: str, model: str, buffer: ReplyBuffer) -> None:
        super().__init__(chat, f"chatcmpl-{request_id}", model, buffer)
        self._wants_logprobs = chat.logprobs
        self._wants_token_ids = chat.return_token_ids
        offered = [] if chat.tool_choice.type == "none" else chat.tools
        self._tools = {tool.function.name: tool.function.parameters for tool in offered}
        self._parsers: dict[int, OutputParser] = {}
        self._logprobs = defaultdict[int, LogprobsByPart](lambda: LogprobsByPart(buffer))
        self._call_counts = [0] * chat.n
        self._whole = defaultdict[int, _WholeChoice](lambda: _WholeChoice(buffer))

    def _keep(self, delta: wire.ChoiceDelta) -> None:
        self._whole[delta.index].add(self._parse(delta), self._closing(delta))

    def _whole_choices(self) -> list[Json]:
        return [self._whole[index].to_json() for index in sorted(self._whole)]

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
        """The fields beside the text, of a delta that has just been parsed."""
        closing = {"index": delta.index, "logprobs": None, **ending(delta)}
        if self._wants_logprobs:
            entries = self._logprobs[delta.index].add(delta, self._parsers[delta.index].spans)
            closing["logprobs"] = {"content": entries, "refusal": None}
        if self._wants_token_ids:
            closing["token_ids"] = list(delta.token_ids)
        if delta.finish_reason == wire.FINISH_REASON_STOP and self._call_counts[delta.index] and not delta.stop_string:
            closing["finish_reason"] = "tool_calls"
        return closing
