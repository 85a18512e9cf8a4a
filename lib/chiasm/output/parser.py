"""The one parser of a choice's text, for streamed and whole replies alike."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeAlias

from chiasm.output.calls import Arguments, Call, CallReader, Content, Tools
from chiasm.output.formats import ReasoningFormat, ToolSyntax
from chiasm.output.parts import Part, Span
from chiasm.output.thought import Kind, Phase, Thought


@dataclass(frozen=True)
class Reasoning:
    text: str


Event: TypeAlias = Reasoning | Content | Call | Arguments

_PARTS = {Kind.ANSWER: Part.CONTENT, Kind.REASONING: Part.REASONING, Kind.MARKER: Part.MARKER}


class OutputParser:
    def __init__(self, markers: ReasoningFormat | None, phase: Phase, syntax: ToolSyntax | None, tools: Tools) -> None:
        """Calls are looked for only in the answer, and only if tools were offered."""
        self.spans: list[Span] = []  # of the text whose part became certain in the last `feed`, in order
        self._undecided: deque[Span] = deque()  # from the first content that may yet be a call
        self._thought = Thought(markers, phase)
        self._calls = CallReader(syntax, tools) if syntax and tools else None

    def feed(self, text: str, *, last: bool = False) -> list[Event]:
        """What is now certain. Neighbours of one kind are joined. With `last`, also all that was held back."""
        reasoning = answer = ""
        for kind, piece in self._thought.feed(text, last=last):
            self._undecided.append(Span(_PARTS[kind], len(piece)))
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
        self.spans = list(self._decide(self._calls.spans if self._calls else [Span(Part.CONTENT, len(answer))]))
        return events

    def _decide(self, of_answer: list[Span]) -> Iterator[Span]:
        """Puts the answer's own spans in its place among reasoning and markers."""
        undecided = self._undecided
        for part, left in of_answer:
            while left:
                head = undecided.popleft()
                if head.part is not Part.CONTENT:
                    yield head
                    continue
                taken = min(left, head.characters)
                yield Span(part, taken)
                left -= taken
                if taken < head.characters:
                    undecided.appendleft(Span(Part.CONTENT, head.characters - taken))
        while undecided and undecided[0].part is not Part.CONTENT:
            yield undecided.popleft()
