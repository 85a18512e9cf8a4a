"""Puts a chat in the form that one template takes. What the template would drop is written out as text."""

import json
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, TypeAlias

from chiasm.errors import InvalidRequestError
from chiasm.media import kind_of
from chiasm.models.registry import Vision
from chiasm.output.calls import write_calls
from chiasm.output.formats import TOOL_SYNTAXES, ToolSyntax
from chiasm.v1.decoder_pb2 import Chat, Message
from chiasm_decoder.prompt.validation import read_object, read_tools
from chiasm_decoder.tokenizer.tokenizer import Vocabulary

Turn: TypeAlias = dict[str, Any]  # until the end, its content is a list of texts and `Kind`s


class Kind(Enum):
    IMAGE = "image"
    VIDEO = "video"


@dataclass(frozen=True)
class TemplateCapabilities:
    """What a template can take. The defaults ask the least of it."""

    roles_with_parts: frozenset[str] = frozenset()  # their content is a list, and not a string
    media_parts: frozenset[tuple[str, str]] = (
        frozenset()
    )  # each role and kind of media that it writes a placeholder for
    system: Literal["anywhere", "first", "never"] = "never"
    tools: Literal["variable", "message", "never"] = "never"
    calls: Literal["objects", "strings", "metadata", "never"] = "never"
    no_content: str | None = ""  # beside a call
    rich_calls: bool = False  # several in one message, and beside text
    result_role: str | None = None


@dataclass(frozen=True)
class Conversation:
    vocabulary: Vocabulary
    habits: TemplateCapabilities
    syntax: ToolSyntax
    vision: Vision | None
    media_first: bool

    def arrange(self, chat: Chat) -> tuple[list[Turn], list[Turn] | None]:
        """The template's `messages` and `tools`."""
        turns: list[Turn] = []
        for message in chat.messages:
            self._append(turns, message)
        tools = self._tools(chat)
        if tools and self.habits.tools == "never":
            if turns[0]["role"] != "system":
                turns.insert(0, {"role": "system", "content": []})
            turns[0]["content"] = _joined(turns[0]["content"], [self._describe(tools)])
        turns = self._place_system(turns)
        if tools and self.habits.tools == "message":
            turns.insert(0, {"role": "system", "content": [], "tools": tools})
        for turn in turns:
            is_silent_call = "tool_calls" in turn and not any(turn["content"])
            turn["content"] = self.habits.no_content if is_silent_call else self._content(turn)
        return turns, tools if tools and self.habits.tools == "variable" else None

    def protect(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.protect(key): self.protect(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.protect(item) for item in value]
        return self.vocabulary.protect(value) if isinstance(value, str) else value

    def _append(self, turns: list[Turn], message: Message) -> None:
        is_models_own = message.role == "assistant"  # where the markers that it wrote must read as it wrote them
        content = [
            Kind(kind_of(part.media))
            if part.HasField("media")
            else self.vocabulary.protect(part.text, but_markers=is_models_own)
            for part in message.content
        ]
        if self.media_first:
            content.sort(key=lambda part: isinstance(part, str))
        extras = {"name": message.name, "tool_call_id": message.tool_call_id, "reasoning_content": message.reasoning}
        turn = {"role": message.role, "content": content, **self.protect({k: v for k, v in extras.items() if v})}
        if message.tool_calls:
            turns += self._with_calls(turn, message)
        elif message.role != "tool":
            turns.append(turn)
        elif self.habits.result_role:
            turns.append(turn | {"role": self.habits.result_role})
        else:
            earlier = turns.pop()["content"] if turns and turns[-1]["role"] == "user" else []
            turns.append({"role": "user", "content": _joined(earlier, _joined(["The tool returned:"], content, "\n"))})

    def _with_calls(self, turn: Turn, message: Message) -> list[Turn]:
        calls = [(self.protect(call.name), self.protect(_arguments(call.arguments))) for call in message.tool_calls]
        form, has_text = self.habits.calls, any(text != "" for text in turn["content"])
        if any(isinstance(arguments, str) for _, arguments in calls):
            form = "never"
        if form == "metadata":
            own = [{"role": "assistant", "metadata": name, "content": [_dump(arguments)]} for name, arguments in calls]
            return [turn, *own] if has_text else [*own]
        if form == "never" or ((has_text or len(calls) > 1) and not self.habits.rich_calls):
            return [turn | {"content": _joined(turn["content"], [write_calls(self.syntax, calls)], "\n")}]
        listed = [
            {
                "id": self.protect(call.id),
                "type": "function",
                "function": {"name": name, "arguments": arguments if form == "objects" else _dump(arguments)},
            }
            for call, (name, arguments) in zip(message.tool_calls, calls, strict=True)
        ]
        return [turn | {"tool_calls": listed}]

    def _tools(self, chat: Chat) -> list[Turn]:
        schemas = read_tools(chat)
        functions = [
            {
                "name": tool.name,
                "description": tool.description,
                "parameters": schemas[tool.name] or {"type": "object", "properties": {}},
            }
            for tool in chat.tools
        ]
        return [{"type": "function", "function": self.protect(function)} for function in functions]

    def _describe(self, tools: list[Turn]) -> str:
        listing = "\n".join(_dump(tool["function"]) for tool in tools)
        example = write_calls(self.syntax, [("tool_name", {"parameter": "value"})])
        return f"You can call these tools:\n{listing}\n\nTo call one, answer in this form:\n{example}"

    def _place_system(self, turns: list[Turn]) -> list[Turn]:
        systems, others = ([turn for turn in turns if (turn["role"] == "system") is wanted] for wanted in (True, False))
        if self.habits.system == "anywhere" or not systems:
            return turns
        content: list[str | Kind] = []
        for turn in systems:
            content = _joined(content, turn["content"])
        if self.habits.system == "first":
            return [systems[0] | {"content": content}, *others]
        if others and others[0]["role"] == "user":
            content = _joined(content, others.pop(0)["content"])
        return [{"role": "user", "content": content}, *others]

    def _content(self, turn: Turn) -> str | list[dict[str, str]]:
        """The template places media where it can. Elsewhere they are written as text, with the same markers."""

        def as_text(part: str | Kind) -> str:
            return part if isinstance(part, str) else self.vision.as_text(part.value) if self.vision else ""

        placed = {kind for kind in Kind if (turn["role"], kind.value) in self.habits.media_parts}
        if turn["role"] not in self.habits.roles_with_parts and placed.isdisjoint(turn["content"]):
            return "\n".join(map(as_text, turn["content"]))
        return [
            {"type": part.value}
            if isinstance(part, Kind) and part in placed
            else {"type": "text", "text": as_text(part)}
            for part in turn["content"] or [""]
        ]


DESCRIBED_SYNTAX = TOOL_SYNTAXES["hermes"]  # for a model that has none of its own


def _joined(first: list[str | Kind], second: list[str | Kind], gap: str = "\n\n") -> list[str | Kind]:
    if not first or first == [""]:
        return second
    if second and isinstance(first[-1], str) and isinstance(second[0], str):
        return [*first[:-1], first[-1] + gap + second[0], *second[1:]]
    return first + second


def _arguments(text: str) -> dict[str, Any] | str:
    """A model may have written broken JSON, and the conversation must still go on."""
    try:
        return read_object(text, "arguments", None)
    except InvalidRequestError:
        return text


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
