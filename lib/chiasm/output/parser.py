"""The one parser of a choice's text, for streamed and whole replies alike."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeAlias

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
        """What is now certain. Neighbours of one kind are joined. With `last`, also all that was held back."""
        reasoning = answer = ""
        for kind, piece in self._thought.feed(text, last=last):
            if kind is Kind.ANSWER:
                answer += piece
            elif kind is Kind.REASONING:
                reasoning += piece
        events: list[Event] = [Reasoning(reasoning)] if reasoning else []
        if self._calls:
            for kind_of_event, run in groupby(self._calls.feed(answer, last=last), type):
                parts: list[Any] = list(run)
                events += parts if kind_of_event is Call else [kind_of_event("".join(each.text for each in parts))]
        elif answer:
            events.append(Content(answer))
        return events
