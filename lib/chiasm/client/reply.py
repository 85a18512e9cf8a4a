"""Parses a decoder's raw text into reasoning, content and tool calls, with the parser that the gateway uses."""

import json
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field

from chiasm.client.messages import message
from chiasm.output import Call, Content, Event, OutputParser, Reasoning, parser_for
from chiasm.output.wire import later_release
from chiasm.v1 import decoder_pb2 as wire


@dataclass
class Reply:
    """The model's whole turn in a chat."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[wire.ToolCall] = field(default_factory=list)  # each one's `arguments` is JSON text
    finish_reason: str = ""  # "stop", "length" or "tool_calls", as in OpenAI's API
    usage: wire.Usage = field(default_factory=wire.Usage)

    def to_message(self) -> wire.Message:
        """Returns the assistant message to append to the conversation."""
        turn = message("assistant", self.content)
        turn.reasoning = self.reasoning
        turn.tool_calls.extend(self.tool_calls)
        return turn


class ReplyParser:
    """Turns the responses to a request with one choice into events, and collects those in `reply`."""

    def __init__(self, tools: Iterable[wire.Tool]) -> None:
        self.reply = Reply()
        self._tools = tools
        self._parser: OutputParser | None = None

    def feed(self, response: wire.GenerateResponse) -> list[Event]:
        """Returns the events that this response completes. Text that may be the start of a marker is held back."""
        if self._parser is None:
            # The decoder has accepted the request by now, so the schemas are valid JSON.
            schemas = {tool.name: json.loads(tool.parameters or "{}") for tool in self._tools}
            self._parser = parser_for(response.start, schemas)
        [delta] = response.choices
        events = self._parser.feed(delta.text, last=bool(delta.finish_reason))
        for event in events:
            self._collect(event)
        if delta.finish_reason:
            self.reply.finish_reason = self._finish_reason(delta)
            self.reply.usage.CopyFrom(response.usage)
        return events

    def _collect(self, event: Event) -> None:
        if isinstance(event, Reasoning):
            self.reply.reasoning += event.text
        elif isinstance(event, Content):
            self.reply.content += event.text
        elif isinstance(event, Call):
            self.reply.tool_calls.append(wire.ToolCall(id=f"call_{secrets.token_hex(12)}", name=event.name))
        else:
            self.reply.tool_calls[-1].arguments += event.text

    def _finish_reason(self, last: wire.ChoiceDelta) -> str:
        if last.finish_reason == wire.FINISH_REASON_LENGTH:
            return "length"
        if last.finish_reason != wire.FINISH_REASON_STOP:
            raise later_release(f"the finish reason {last.finish_reason}")
        return "tool_calls" if self.reply.tool_calls and not last.stop_string else "stop"
