"""The one parser of a choice's text, for streamed and whole replies alike."""

from dataclasses import dataclass
from typing import TypeAlias

from chiasm.output.calls import Arguments, Call, CallReader, Content, Tools
from chiasm.output.formats import ReasoningFormat, ToolSyntax
from chiasm.output.thought import Kind, Phase, Thought


@dataclass(frozen=True)
class Reasoning:
    text: str


Event: TypeAlias = Reasoning | Content | Call | Arguments


class OutputParser:
    def __init__(self, markers: ReasoningFormat | None, phase: Phase, syntax: ToolSyntax | None, tools: Tools) -> None:
        """Calls are looked for only in the answer, and only if tools were offered."""
        self._thought = Thought(markers, phase)
        self._calls = CallReader(syntax, tools) if syntax and tools else None

    def feed(self, text: str, *, last: bool = False) -> list[Event]:
        """What is now certain. With `last`, also all that was held back."""
        pieces = self._thought.feed(text, last=last)
        events: list[Event] = [Reasoning(piece) for kind, piece in pieces if kind is Kind.REASONING]
        answer = "".join(piece for kind, piece in pieces if kind is Kind.ANSWER)
        if self._calls:
            events += self._calls.feed(answer, last=last)
        elif answer:
            events.append(Content(answer))
        return events
